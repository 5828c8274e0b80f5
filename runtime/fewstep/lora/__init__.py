"""LoRAs (Hu et al. 2021): reading them as people have them, and applying them at run time."""
