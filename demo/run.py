"""`make demo`: export the demo model, build its engines, and make a picture in 28 steps and in 4."""

import importlib.util
import shutil
import subprocess
import sys
from pathlib import Path

from PIL import Image, ImageDraw

import fewstep
from fewstep.backends.gpus import find_gpus

DEMO = Path(__file__).parent
OUT = Path("build/demo")
PROMPTS = ["a red circle left of a blue square", "a yellow triangle above a green circle"]
# By bundle: its caption, and its export options.
BUNDLES: dict[str, tuple[str, list[object]]] = {
    "euler": ("28 Euler steps", []),
    "lcm": ("4 LCM steps", ["--lora", DEMO / "lcm-lora.safetensors", "--shift", 3]),
}
TILE, CAPTION, GAP = 192, 24, 4


def fewstep_command(*arguments: object) -> None:
    print("\n$ fewstep", *arguments, flush=True)
    subprocess.run([sys.executable, "-m", "fewstep_cli", *map(str, arguments)], check=True)


def main() -> None:
    has_tensorrt = any(map(importlib.util.find_spec, ("tensorrt", "tensorrt_rtx")))
    # TensorRT-RTX cannot build for data-centre cards such as the H100, and needs a target where there is no GPU.
    on_gpu = has_tensorrt and any(gpu.capability in (75, 80, 86, 89, 120, 121) for gpu in find_gpus()[:1])
    sheet = Image.new("RGB", (TILE * len(BUNDLES), CAPTION + TILE * len(PROMPTS)), "white")
    for column, (name, (caption, options)) in enumerate(BUNDLES.items()):
        bundle = OUT / name
        shutil.rmtree(bundle, ignore_errors=True)
        fewstep_command("export", DEMO / "checkpoint", bundle, "--max-sequence-length", 16, *options)
        if has_tensorrt:
            fewstep_command("build", bundle, *([] if on_gpu else ["--gpu", "sm89"]))
        with fewstep.load(bundle, device="cuda" if on_gpu else "cpu") as pipeline:
            results = [pipeline.generate(prompt, seed=0) for prompt in PROMPTS]
            caption += f", {results[-1].timings['total'] * 1000:.0f} ms"
            print(f"{caption} on {pipeline.executor.backend.name} ({pipeline.executor.backend.device})")
        ImageDraw.Draw(sheet).text((column * TILE + 6, 4), caption, "black", font_size=14)
        for row, result in enumerate(results):
            tile = result.images[0].resize((TILE - GAP, TILE - GAP), Image.Resampling.BICUBIC)
            sheet.paste(tile, (column * TILE, CAPTION + row * TILE))
    sheet.save(OUT / "demo.png")
    print(f"\nWrote {OUT / 'demo.png'}")


if __name__ == "__main__":
    main()
