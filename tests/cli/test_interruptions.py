"""Commands that add to a bundle, killed, out of disk, and run at once."""

import importlib.util
import resource
import subprocess
import sys
import time

import fewstep
from fewstep.bundle import Bundle
from fewstep.manifest import files_in

SMALL = ["--steps", "4", "--size", "32x32", "--max-sequence-length", "4", "--device", "cpu"]
COMMANDS = {
    "calibrate": ["--precision", "int8", "--pictures", "1", "--min-psnr", "1", *SMALL],
    "tune": ["--pictures", "4", "--quick", *SMALL],
} | ({"build": ["--gpu", "sm89"]} if importlib.util.find_spec("tensorrt_rtx") else {})


def start(name, bundle):
    command = [sys.executable, "-m", "fewstep_cli", name, bundle, *COMMANDS[name]]
    return subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True)


def whole(path):
    """Return a bundle's manifest, having checked every file and made a picture."""
    bundle = Bundle(path)
    assert all(bundle.path(file) for file in files_in(bundle.manifest))
    with fewstep.load(path, device="cpu") as pipeline:
        assert pipeline.generate("a", num_inference_steps=1).images
    return bundle.manifest


def test_a_bundle_survives_kills_and_a_full_disk_and_then_takes_all_commands_at_once(bundle_copy):
    for name in COMMANDS:
        with start(name, bundle_copy) as process:
            resource.prlimit(process.pid, resource.RLIMIT_FSIZE, (2000, 2000))  # as a full disk would
            errors = process.communicate()[1]
        assert process.returncode == 1
        assert errors.splitlines()[-1].startswith("Error: ")
        assert "Traceback" not in errors
        whole(bundle_copy)

        earlier = set(bundle_copy.glob("derived/*/*"))
        with start(name, bundle_copy) as process:
            while process.poll() is None and set(bundle_copy.glob("derived/*/*")) <= earlier:
                time.sleep(0.001)
            process.kill()
        whole(bundle_copy)

    for process in [start(name, bundle_copy) for name in COMMANDS]:
        errors = process.communicate()[1]
        assert process.returncode == 0, errors
    manifest = whole(bundle_copy)
    assert (list(manifest.variants), list(manifest.plans), bool(manifest.engines)) == (
        ["int8"],
        ["fast"],
        "build" in COMMANDS,
    )
    assert set(bundle_copy.glob("derived/*")) == {
        (bundle_copy / file.path).parent for file in files_in(manifest) if file.path.startswith("derived/")
    }
