"""One module for each network. Each declares its graphs' inputs and shape ranges beside the definition."""

from fewstep.batches import MAX_BATCH

BATCH = (1, MAX_BATCH)
# A row for each picture and guidance branch.
ROWS = (1, 2 * MAX_BATCH)
# The timesteps that one call of a conditioning graph covers.
EVALUATIONS = (1, 32)
