"""The `fewstep` command: parse, call, print."""
