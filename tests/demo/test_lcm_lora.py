"""The committed LCM-LoRA, on a few of the prompts that it was not trained on."""

import fewstep
from benchmarks.lcm_quality import DEMO, LCM, score
from fewstep_export.export import export


def test_four_steps_are_accurate_and_varied(models, tmp_path):
    lora = DEMO / "lcm-lora.safetensors"
    export(models.checkpoint("demo"), tmp_path, precision="fp32", lora_rank=32, defaults={"max_sequence_length": 16})
    with fewstep.load(tmp_path, device="cpu", loras={"lcm": lora}) as pipeline:
        accuracy, variety = score(pipeline, 48, loras={"lcm": 1}, **LCM)
    assert accuracy >= 0.75
    assert variety >= 0.62  # the teacher's
