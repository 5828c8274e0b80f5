"""LoRAs (Hu et al. 2021): reading them as people have them, and applying them at run time."""

# The highest `lora_rank`, which limits the sum of the ranks of a request's LoRAs.
MAX_RANK = 512
