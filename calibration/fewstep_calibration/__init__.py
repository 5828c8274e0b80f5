"""Everything that runs a model to measure or improve it."""
