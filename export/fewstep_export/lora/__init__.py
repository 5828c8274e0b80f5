"""LoRAs at export: merging them into the weights, and adding branches for those given at run time."""
