"""From process start to a saved picture of the demo model, beside diffusers. Both use their default settings."""

import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.harness.timing import seconds

CHECKPOINT = Path(__file__).resolve().parents[1] / "demo" / "checkpoint"
PROMPT = "a red circle left of a blue square"
DIFFUSERS = """
import sys, diffusers
diffusers.StableDiffusion3Pipeline.from_pretrained(sys.argv[1])(sys.argv[2]).images[0].save(sys.argv[3])
"""
RUNS = 5


def python(*arguments: object) -> float:
    """Run the interpreter, and return its seconds."""
    return seconds(lambda: subprocess.run([sys.executable, *map(str, arguments)], check=True, capture_output=True))


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        python("-m", "fewstep_cli", "export", CHECKPOINT, folder / "bundle")
        ours = "-m", "fewstep_cli", "generate", folder / "bundle", PROMPT, "--device", "cpu", "-o", folder / "ours.png"
        theirs = "-c", DIFFUSERS, CHECKPOINT, PROMPT, folder / "theirs.png"
        pairs = [(python(*ours), python(*theirs)) for _ in range(RUNS)]
    fewstep, diffusers = map(statistics.median, zip(*pairs, strict=True))
    print(f"fewstep {fewstep:.2f} s, diffusers {diffusers:.2f} s: {diffusers / fewstep:.1f} times as fast")


if __name__ == "__main__":
    main()
