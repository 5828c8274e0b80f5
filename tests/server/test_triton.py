"""The repository in deploy/triton, in the Triton server that NVIDIA's `nvidia-pytriton` wheel holds."""

import json
import os
import re
import shlex
import shutil
import socket
import subprocess
import sys
import sysconfig
from concurrent.futures import wait
from contextlib import ExitStack
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import psutil
import pytest

from benchmarks.harness.server_process import ROOT, get, wait_for
from tests.server.clients import STEPS, distance, example, expected, file_of

pytestmark = pytest.mark.skipif(not find_spec("pytriton"), reason="`make test-triton` runs these")
BATCH = 3
SERVICES = ("http", "grpc", "metrics")


def documented_options():
    manual = (ROOT / "docs" / "serving.md").read_text().replace("\\\n", " ")
    options = shlex.split(re.search(r"^tritonserver (.*)", manual, re.MULTILINE)[1])
    assert {f"--{service}-address=127.0.0.1" for service in SERVICES} <= set(options)
    return options


@pytest.fixture
def triton(bundle, tmp_path, capfd):
    wheel, folder = Path(find_spec("pytriton").origin).parent, tmp_path
    model = shutil.copytree(ROOT / "deploy" / "triton", folder / "models") / "fewstep"
    # Waiting for a whole batch, however long it takes, makes the batches known.
    waiting = f"max_queue_delay_microseconds: 100000000 preferred_batch_size: [{BATCH}]"
    config = (model / "config.pbtxt").read_text().replace("max_queue_delay_microseconds: 1000", waiting)
    config += 'parameters { key: "FORCE_CPU_ONLY_INPUT_TENSORS" value { string_value: "yes" } }'  # Triton's own
    (model / "config.pbtxt").write_text(config.replace('"/bundle"', json.dumps(str(bundle))))
    stubs = wheel / "tritonserver" / "python_backend_stubs" / sysconfig.get_python_version()
    if not stubs.exists():
        pytest.skip(f"nvidia-pytriton has no back end for Python {stubs.name}")
    backends = shutil.copytree(wheel / "tritonserver" / "backends", folder / "backends")
    shutil.copy(stubs / "triton_python_backend_stub", backends / "python")
    with ExitStack() as stack:
        free = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in SERVICES]
        ports = {service: each.getsockname()[1] for service, each in zip(SERVICES, free, strict=True)}
    address = f"127.0.0.1:{ports['http']}"
    command = [
        wheel / "tritonserver" / "bin" / "tritonserver",
        *(model.parent if word == "deploy/triton" else word for word in documented_options()),
        f"--backend-directory={backends}",
        *(f"--{service}-port={port}" for service, port in ports.items()),
    ]
    libraries = [sysconfig.get_config_var("LIBDIR"), str(wheel.parent / "nvidia_pytriton.libs")]
    environment = os.environ | {
        "LD_LIBRARY_PATH": os.pathsep.join(libraries),
        # The stub ignores PYTHONPATH, and takes its packages from the first Python on PATH.
        "PATH": os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]]),
    }
    with subprocess.Popen(command, env=environment) as process:
        try:
            wait_for(lambda: get(f"http://{address}/v2/health/ready")[0] == 200 or process.poll() is not None)
            assert process.poll() is None
            sockets = psutil.Process(process.pid).net_connections()
            hosts = {each.laddr.ip.removeprefix("::ffff:") for each in sockets if each.status == psutil.CONN_LISTEN}
            assert hosts == {"127.0.0.1"}
            yield address
        finally:
            process.terminate()


def infer(address, fields, **files):
    import tritonclient.http as triton

    inputs = []
    for name, content in {"request": json.dumps(fields).encode(), **files}.items():
        array = np.frombuffer(content, np.uint8)[None]
        inputs.append(triton.InferInput(name, array.shape, "UINT8").set_data_from_numpy(array))
    with triton.InferenceServerClient(address, network_timeout=120) as client:
        return json.loads(client.infer("fewstep", inputs).as_numpy("response").tobytes())


def test_a_mixed_batch_gives_each_request_the_librarys_pictures(triton, pipeline, pool, capfd):
    common = {"size": "32x32", "num_inference_steps": STEPS, "seed": 0}
    requests = [
        {"prompt": "a fox"},
        {"prompt": "a fox", "size": "33x32"},
        {"prompt": "雪 and an owl", "n": 2, "seed": 5},
        {"prompt": "a hare", "size": "48x32"},
        {"prompt": "a hare", "stream": True},
    ]
    fox, bad, owls, hare, streamed = (pool.submit(infer, triton, common | request) for request in requests)
    exec(example("tritonclient").replace("127.0.0.1:8000", triton), manual := {})
    wait([fox, bad, owls, hare, streamed])
    (photo,) = expected(pipeline, "a mole")
    # Triton batches only requests that have the same inputs, so the edits go apart.
    edited, *broken = (
        pool.submit(infer, triton, common | {"prompt": "a fox"}, image=file) for file in (file_of(photo), b"?", b"??")
    )
    images = [
        *expected(pipeline, "a fox"),
        *expected(pipeline, "雪 and an owl", seed=5, num_images_per_prompt=2),
        *expected(pipeline, "a hare", width=48),
        *expected(pipeline, "a fox", image=photo),
        *pipeline.generate("a red circle", seed=1).images,
    ]
    answers = [*(future.result() for future in (fox, owls, hare, edited)), manual["answer"]]
    entries = [entry for answer in answers for entry in answer["data"]]
    assert max(distance(entry["b64_json"], image) for entry, image in zip(entries, images, strict=True)) <= 1
    assert "[400] width is 33" in str(bad.exception())
    assert all("image cannot be read" in str(future.exception()) for future in broken)
    assert "one answer" in str(streamed.exception())
    (statistics,) = json.loads(get(f"http://{triton}/v2/models/fewstep/stats")[1])["model_stats"]
    assert [batch["batch_size"] for batch in statistics["batch_stats"]] == [BATCH]
    assert "Traceback" not in capfd.readouterr().err
