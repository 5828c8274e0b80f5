"""diffusers behind a plain FastAPI handler, started as `fewstep serve` is."""

import base64
import io
import socket
import threading
from typing import Any

import click
import diffusers
import torch
import uvicorn
from fastapi import FastAPI

from fewstep.server.logs import log, log_to_stderr


@click.command()
@click.argument("command", type=click.Choice(["serve"]), expose_value=False)
@click.argument("checkpoint")
@click.option("--port", type=int, required=True)
@click.option("--max-sequence-length", type=int, required=True)
def main(checkpoint: str, port: int, max_sequence_length: int) -> None:
    pipeline = diffusers.DiffusionPipeline.from_pretrained(checkpoint, dtype=torch.float32)
    pipeline.set_progress_bar_config(disable=True)
    app, lock = FastAPI(), threading.Lock()  # a pipeline keeps a request's state on itself

    @app.post("/v1/images/generations")
    def generate(request: dict[str, Any]) -> dict[str, Any]:
        generator = torch.Generator().manual_seed(request.pop("seed"))
        with lock:
            image = pipeline(**request, generator=generator, max_sequence_length=max_sequence_length).images[0]
        image.save(file := io.BytesIO(), "png", compress_level=1)
        return {"data": [{"b64_json": base64.b64encode(file.getvalue()).decode()}]}

    with socket.create_server(("127.0.0.1", port)) as listener:
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        log_to_stderr()
        log("listening", url=f"http://127.0.0.1:{listener.getsockname()[1]}")
        log("ready")
        uvicorn.Server(uvicorn.Config(app, log_config=None, access_log=False, timeout_keep_alive=75)).run([listener])


if __name__ == "__main__":
    main()
