"""A real Ray, with two replicas on the CPU."""

import os
import re
import signal
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec
from pathlib import Path

import openai
import psutil
import pytest

import fewstep
from benchmarks.harness.server_process import ROOT, get, wait_for
from tests.server.clients import client_of, distance, expected, generate
from tests.server.isolation import run_isolated

pytestmark = pytest.mark.skipif(not find_spec("ray"), reason="Ray is not installed")
URL, KEY = "http://127.0.0.1:8000", "sesame"


@pytest.mark.filterwarnings("ignore::DeprecationWarning")  # Ray's own
def test_the_example_builds_only_with_a_key_and_takes_a_gpu_for_each_replica(monkeypatch):
    import yaml
    from ray.serve.schema import ServeDeploySchema

    from fewstep.server.ray import build

    (example,) = ServeDeploySchema(**yaml.safe_load((ROOT / "deploy" / "ray.yaml").read_text())).applications
    assert example.import_path == f"{build.__module__}:build"
    monkeypatch.delenv("FEWSTEP_API_KEY", raising=False)
    with pytest.raises(fewstep.FewstepError, match="needs an API key"):
        build(example.args)
    deployment = build(example.args | {"no_auth": True})._bound_deployment
    assert (deployment.num_replicas, deployment.ray_actor_options["num_gpus"]) == (2, 1)


@pytest.mark.slow
def test_no_picture_is_lost_when_a_replica_is_killed_under_load(bundle):
    with tempfile.TemporaryDirectory() as home:  # short, since Ray keeps sockets in it
        run_isolated("tests.server.test_ray:kill_a_replica", bundle, home)


def kill_a_replica(bundle, home):
    # Without this file Ray asks the clouds' metadata services where it is, even with usage statistics off.
    Path(home, "ray_bootstrap_config.yaml").write_text("max_workers: 0")
    os.environ.update(
        HOME=home, FEWSTEP_API_KEY=KEY, RAY_USAGE_STATS_ENABLED="0", RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0"
    )
    import ray
    from ray import serve

    from fewstep.server.ray import build

    ray.init("local", num_cpus=2, num_gpus=0, include_dashboard=False, object_store_memory=10**8, _temp_dir=home)
    serve.start(http_options={"host": "127.0.0.1", "port": 8000})
    serve.run(build({"bundle": bundle, "device": "cpu", "replicas": "2"}))
    with fewstep.load(bundle) as pipeline:
        images = expected(pipeline, "a fox", num_images_per_prompt=8)

    client, answers, stop = client_of(URL, KEY, retries=2), [], threading.Event()  # the client's default

    def in_metrics(pattern):
        return re.search(pattern, client.get(f"{URL}/metrics", cast_to=str))

    def replica_that_answers():
        return in_metrics(r'replica="(\w+)"')[1]

    def keep_asking(seed):
        while not stop.is_set():
            answers.append(distance(generate(client, "a fox", seed=seed).data[0].b64_json, images[seed]))

    assert [get(URL + path)[0] for path in ("/", "/ready", "/v1/models")] == [200, 200, 401]
    events = list(generate(client, "a fox", stream=True, partial_images=2))
    assert [distance(event.b64_json, images[0]) <= 1 for event in events] == [False, False, True]
    with pytest.raises(openai.BadRequestError, match="n is 0"):
        generate(client, "a fox", n=0)
    with generate(client, "a fox", n=10, stream=True, partial_images=8, extra={"num_inference_steps": 100}):
        pass
    wait_for(lambda: in_metrics(r'outcome="cancelled".* 1\.0\n'))
    seen = set()
    wait_for(lambda: seen.add(replica_that_answers()) or len(seen) == 2)

    with ThreadPoolExecutor(4) as pool:
        clients = [pool.submit(keep_asking, seed) for seed in range(4)]
        try:
            wait_for(lambda: len(answers) >= 12)
            # Only this test's processes are visible in its namespace.
            titles = {process: " ".join(process.info["cmdline"] or []) for process in psutil.process_iter(["cmdline"])}
            victim, _ = [process for process, title in titles.items() if "ServeReplica" in title]
            victim.send_signal(signal.SIGKILL)
            before = len(answers)
            wait_for(lambda: len(answers) >= before + 20 or any(each.done() for each in clients))
        finally:
            stop.set()
    assert [each.exception() for each in clients] == [None] * 4
    assert max(answers) <= 1
    wait_for(lambda: replica_that_answers() not in seen)
