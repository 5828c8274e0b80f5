"""Teach a trained demo model to keep shapes in proportion, which plain flow matching learns last.

Its inputs are made from distorted shapes and its targets from true ones, so it learns to mend its own errors.
"""

import argparse
import random
from pathlib import Path

import numpy as np
import torch
from diffusers import AutoencoderKL, StableDiffusion3Pipeline
from torch import Tensor

from demo.evaluate import CHECKPOINT
from demo.shapes import SCENES, draw
from demo.train import PROMPTS, SIZE_SHARES, Dataset, Size, best_device, save, to_signed, train_denoiser

DISTORTION = 0.07
RATE = 0.15  # Of the first training's.


@torch.no_grad()
def encode(vae: AutoencoderKL, labels: list[int], seeds: list[int], size: Size, distortion: float) -> Tensor:
    drawn = [draw(PROMPTS[label], seed, size, distortion) for label, seed in zip(labels, seeds, strict=True)]
    chunks = torch.from_numpy(np.array(drawn)).to(vae.device).split(32)
    latents = torch.cat([vae.encode(to_signed(chunk)).latent_dist.mode() for chunk in chunks])
    return (latents - vae.config.shift_factor) * vae.config.scaling_factor


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=420)
    parser.add_argument("--dataset", type=int, default=5000, help="pairs of pictures to train on")
    parser.add_argument("--batch", type=int, default=32)
    parser.add_argument("--checkpoint", type=Path, default=CHECKPOINT, help="the folder to read and write")
    parser.add_argument("--seed", type=int, default=1)
    args = parser.parse_args()

    random.seed(args.seed)
    torch.manual_seed(args.seed)
    pipeline = StableDiffusion3Pipeline.from_pretrained(args.checkpoint).to(best_device())
    # Triangles seldom go wrong.
    weights = [1 + sum(figure.shape != "triangle" for figure in scene.figures) for scene in SCENES.values()]
    dataset: Dataset = {}
    distorted = {}
    for size, share in SIZE_SHARES.items():
        labels = random.choices(range(1, len(PROMPTS)), weights, k=round(args.dataset * share))
        seeds = [random.getrandbits(64) for _ in labels]
        dataset[size] = encode(pipeline.vae, labels, seeds, size, 0), torch.tensor(labels, device=pipeline.device)
        distorted[size] = encode(pipeline.vae, labels, seeds, size, DISTORTION)
    train_denoiser(pipeline, dataset, args.seconds, args.batch, distorted, RATE)
    save(pipeline, args.checkpoint)


if __name__ == "__main__":
    main()
