import os
import shlex
from pathlib import Path
from typing import Any

import click

from fewstep_calibration.distill.recipe import Recipe
from fewstep_cli import options
from fewstep_cli.output import quiet_diffusers
from fewstep_cli.signals import cleaning_up
from fewstep_cli.source_options import config_option

_FLAGS = {"num_inference_steps": "steps", "guidance_scale": "guidance"}


def _recipe_option(flag: str, text: str, **details: Any) -> Any:
    default = getattr(Recipe(), flag.removeprefix("--").replace("-", "_"))
    return click.option(flag, default=default, show_default=True, help=text, **details)


@click.command("distill")
@click.argument("model")
@click.argument("lora_file", type=click.Path(dir_okay=False, path_type=Path))
@config_option
@click.option("--pictures", metavar="FOLDER", help="Train on these pictures, captioned by .txt or metadata.jsonl.")
@options.prompts_option
@_recipe_option("--teacher-samples", "How many pictures the teacher makes of the prompts.")
@click.option("--fine-tune", metavar="LORA", help="Go on from a distilled LoRA, on --pictures and with no teacher.")
@_recipe_option("--train-steps", "Optimizer steps.")
@_recipe_option("--batch", "Examples in a pass, on each GPU.")
@_recipe_option("--accumulate", "Passes in a step.")
@_recipe_option("--learning-rate", "AdamW's peak learning rate.")
@_recipe_option("--rank", "The LoRA's rank.")
@_recipe_option("--skip", "How many of the model's 1,000 timesteps one step of the teacher covers.")
@click.option(
    "--guidance",
    type=options.number_range,
    metavar="X[:X]",
    help="The teacher's guidance scale, or a range.  [default: the model's]",
)
@click.option("--embed-guidance", is_flag=True, help="Make the scale an input of the student, over that range.")
@click.option("--save-unet", metavar="FOLDER", help="Also save such a student as a diffusers UNet, in a new folder.")
@click.option("--shift", type=float, help="How far a flow model's steps crowd toward noise.  [default: the model's]")
@_recipe_option("--ema", "The decay of a moving average that gives the targets; at 0 the student does.")
@click.option("--size", type=options.size, metavar="WxH", help="Width and height in pixels.  [default: the model's]")
@_recipe_option("--max-sequence-length", "The number of T5 tokens.")
@click.option("--no-t5", is_flag=True, help="Leave out SD3's third text encoder.")
@_recipe_option(
    "--precision", "The model's precision; the LoRA trains in fp32.", type=click.Choice(["bf16", "fp16", "fp32"])
)
@click.option("--gradient-checkpointing", is_flag=True, help="Use less memory and more time.")
@click.option("--save-every", default=250, show_default=True, help="Steps between saved states and sample grids.")
@_recipe_option("--seed", "The seed of all that is random.")
@cleaning_up()
def command(model: str, lora_file: Path, no_t5: bool, **given: Any) -> None:
    """Train an LCM-LoRA, for pictures in about four steps.

    MODEL is a diffusers folder, a single file or a Hub id, and LORA_FILE a new .safetensors file.
    It learns from --pictures, or else from the model's own pictures of --prompts.
    Repeat the command to resume an interrupted run.
    For several GPUs, start it with `accelerate launch --no_python`.
    """
    recipe = Recipe(t5=not no_t5, **{name: given.pop(name) for name in Recipe.__struct_fields__ if name in given})
    quiet_diffusers()
    with options.needs_extra("distill"):
        from fewstep_calibration.distill.train import distill

    settings = distill(model, lora_file, recipe, progress=True, **given)
    flags = " ".join(f"--{_FLAGS.get(name, name)} {value}" for name, value in settings.items())
    if os.environ.get("RANK", "0") == "0":  # the first of several processes
        click.echo(f"Wrote {lora_file}. Export with --lora {shlex.quote(str(lora_file))}, which sets {flags}")
