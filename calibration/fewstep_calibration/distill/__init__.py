"""Latent consistency distillation into a LoRA. `train.distill` runs it, and `recipe.Recipe` holds its options."""
