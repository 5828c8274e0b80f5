"""Mixed traffic through a server from one `fewstep optimize`, beside the same bundle served with `--exact`."""

import base64
import io
import json
import random
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import click
import numpy as np
from PIL import Image

from benchmarks.harness.server_process import ROOT, Server, serving
from benchmarks.serving_load import DEMO, T5_TOKENS
from fewstep.manifest.engines import SizeRange
from fewstep_calibration.optimize import optimize
from fewstep_calibration.optimize.report import table
from fewstep_calibration.prompts import read_prompts, split_prompts
from fewstep_calibration.quality import compare
from fewstep_cli.output import print_table

Json = dict[str, Any]

STEPS, GUIDANCE, SIDES = (28, 20), (3, 9), (48, 96)
NEGATIVES = ("washed out, dull", "grainy", "a white square")
# The servers take turns, so that other work on the machine slows both alike.
TURN, CLIENTS = 25, 4


def random_request(number: int, prompts: list[str]) -> Json:
    """One in ten has untuned steps, one in seven has guidance outside the range, and one in five is an edit."""
    draw = random.Random(number)
    request: Json = {
        "prompt": draw.choice(prompts),
        "seed": number,
        "guidance_scale": round(draw.uniform(GUIDANCE[0] - 0.5, GUIDANCE[1] + 0.5), 2),
        "num_inference_steps": draw.randint(4, 40) if draw.random() < 0.1 else draw.choice(STEPS),
        "negative_prompt": draw.choice(NEGATIVES) if draw.random() < 1 / 3 else None,
    }
    if draw.random() >= 0.2:
        return request | {"size": "x".join(str(draw.randrange(SIDES[0], SIDES[1] + 1, 8)) for _ in range(2))}
    size = draw.randint(*SIDES), draw.randint(*SIDES)
    request["images"] = [_upload(Image.open(ROOT / "docs" / "demo.png").convert("RGB").resize(size))]
    mask = Image.new("RGBA", size, "black")
    mask.paste(0, (0, 0, size[0], size[1] // 2))
    return request | ({"mask": _upload(mask)} if draw.random() < 0.5 else {})


def _upload(image: Image.Image) -> Json:
    image.save(file := io.BytesIO(), "png")
    return {"image_url": "data:image/png;base64," + base64.b64encode(file.getvalue()).decode()}


def ask(server: Server, request: Json) -> Json:
    with server.connection() as connection:
        path = f"/v1/images/{'edits' if 'images' in request else 'generations'}"
        connection.request("POST", path, json.dumps(request), {"content-type": "application/json"})
        return json.loads(connection.getresponse().read())


def _pixels(answer: Json) -> Any:
    return np.asarray(Image.open(io.BytesIO(base64.b64decode(answer["data"][0]["b64_json"]))))


@click.command()
@click.argument("bundle", type=click.Path(resolve_path=True, path_type=Path))
@click.option("--requests", "count", default=500, show_default=True)
def main(bundle: Path, count: int) -> None:
    """Optimize the demo model into BUNDLE, unless that has been done, and serve it."""
    prompts, exporting = read_prompts(ROOT / "demo" / "prompts.txt"), {"defaults": {"max_sequence_length": T5_TOKENS}}
    sizes = [SizeRange((SIDES[0],) * 2, (SIDES[1],) * 2)]
    report = optimize(
        DEMO, bundle, prompts, sizes=sizes, guidance=GUIDANCE, steps=STEPS, exporting=exporting, progress=True
    )
    print_table(*table(report))
    click.echo("\n".join(report.notes))
    requests = [random_request(number, split_prompts(prompts).held_out) for number in range(count)]
    seconds, answers = [0.0, 0.0], (list[Json](), list[Json]())
    with serving(bundle) as fast, serving(bundle, "--exact") as exact, ThreadPoolExecutor(CLIENTS) as clients:
        for first in range(0, count, TURN):
            for at, server in enumerate([fast, exact]):
                started = time.perf_counter()
                answers[at].extend(clients.map(partial(ask, server), requests[first : first + TURN]))
                seconds[at] += time.perf_counter() - started
    if refused := Counter(answer["error"]["message"] for each in answers for answer in each if "error" in answer):
        raise click.ClickException(f"{refused.total()} requests were refused: {refused}")
    rows = []
    for label, plans in ("on the plan", [report.after.plan]), ("on the plain sampler", [None]):
        if pairs := [pair for pair in zip(*answers, strict=True) if pair[0]["plan"] in plans]:
            quality = compare(*(map(_pixels, each) for each in zip(*pairs, strict=True)))
            rows.append([label, f"{len(pairs) / count:.0%}", f"{quality.psnr:.1f}", f"{quality.different:.1%}"])
    print_table(["Requests", "Share", "Mean PSNR", "Different pictures"], rows)
    rates = " against ".join(f"{count / each:.2f}" for each in seconds)
    click.echo(f"None of {count} was refused. {rates} requests a second: {seconds[1] / seconds[0]:.2f}x.")


if __name__ == "__main__":
    main()
