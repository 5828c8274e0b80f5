"""LoRAs at export: merging them into the weights, and leaving room for those given at run time."""
