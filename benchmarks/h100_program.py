"""Compile a bundle's graph for an H100 without one, and list the kernels. Needs `jax[cuda13]`.

JAX 0.12 cannot compile cuDNN's attention with no device: use 0.11, unless the Hopper kernel takes all of it.
"""

import functools
import math
import os
import re
from collections import Counter
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import click
import jax
from jax._src.cudnn import fused_attention_stablehlo
from jax.experimental import topologies

from fewstep.backends.graphs.model import OnnxModel
from fewstep.backends.xla.choices import Choice
from fewstep.backends.xla.gpu import compiler_options, for_gpu
from fewstep.backends.xla.lowering import lower
from fewstep.backends.xla.reader import OnnxGraph, read_model
from fewstep.bundle import Bundle

# An H100 SXM, in the text form of XLA's GpuTargetConfigProto.
H100 = """
platform_name: "CUDA" device_description_str: "NVIDIA H100 80GB HBM3" dnn_version_info { major: 9 minor: 10 }
gpu_device_info {
  cuda_compute_capability { major: 9 feature_extension: ACCELERATED_FEATURES }
  core_count: 132 fpus_per_core: 128 clock_rate_ghz: 1.98
  threads_per_warp: 32 threads_per_block_limit: 1024 threads_per_core_limit: 2048
  registers_per_core_limit: 65536 registers_per_block_limit: 65536
  shared_memory_per_block: 49152 shared_memory_per_block_optin: 232448 shared_memory_per_core: 233472
  block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
  thread_dim_limit_x: 1024 thread_dim_limit_y: 1024 thread_dim_limit_z: 64
  memory_bandwidth: 3350000000000 l2_cache_size: 52428800 device_memory_size: 85000000000
  driver_version: "13.0.0" runtime_version: "13.0.0" compile_time_toolkit_version: "13.0.0" dnn_version: "9.10.0"
}"""
VIEWS = ("tuple", "bitcast")


def compile_for_h100(model: OnnxGraph, inputs: dict[str, tuple[Any, Any]], wanted: Collection[str]) -> str:
    """Return XLA's optimized program, given each input's shape and type, and the candidates that are to win."""

    def choose(choice: Choice, *arguments: Any) -> Any:
        *_, last = choice.candidates
        return choice.candidates[next((name for name in wanted if name in choice.candidates), last)](*arguments)

    os.environ["JAX_SKIP_CUDA_CONSTRAINTS_CHECK"] = "1"
    device = topologies.get_topology_desc("h100", "cuda", target_config=H100, topology="1x1x1").devices[0]
    spec = functools.partial(jax.ShapeDtypeStruct, sharding=jax.sharding.make_single_device_sharding(device))
    options, model = compiler_options(model), for_gpu(model, choose)
    weights = {name: spec(array.shape, array.dtype) for name, array in model.weights.items()}
    function = jax.jit(functools.partial(lower, model), compiler_options=options)
    # Each attention asks the local device whether it will work.
    with (
        mock.patch.object(fused_attention_stablehlo, "check_compute_capability", return_value=True),
        mock.patch.object(fused_attention_stablehlo, "is_cuda_compute_capability_equal", return_value=False),
        mock.patch("jax.extend.backend.get_default_device", return_value=device),
    ):
        return function.lower(weights, {name: spec(*kind) for name, kind in inputs.items()}).compile().as_text()


class Instruction(NamedTuple):
    shape: str
    opcode: str
    operands: list[str]
    rest: str

    @property
    def elements(self) -> int:
        return math.prod(map(int, re.findall(r"\d+", re.findall(r"\[.*?\]", self.shape)[0])))

    @property
    def item_size(self) -> int:
        return int(bits[1]) // 8 if (bits := re.match(r"[a-z]+(\d+)", self.shape)) else 1


Computation = dict[str, Instruction]


def parse(program: str) -> dict[str, Computation]:
    """Return a program's computations by name. The one that lists its kernels is "ENTRY"."""
    return {
        name: {
            result: Instruction(shape, opcode, re.findall(r"%[^,\s]+", operands), rest)
            for result, shape, opcode, operands, rest in re.findall(r"(%\S+) = (.*?) ([\w-]+)\((.*?)\)(.*)", body)
        }
        for name, body in re.findall(r"^(\S+) [^\n]*\{\n(.*?)^\}", re.sub(r"/\*.*?\*/", "", program), re.M | re.S)
    }


def bytes_moved(fusion: Computation) -> int:
    """Count what a kernel writes, and once what it needs of each input. It updates an array in place."""

    def results(name: str) -> list[str]:
        each = fusion[name]
        if each.opcode == "dynamic-update-slice":
            return each.operands[1:2]
        return [x for operand in each.operands for x in results(operand)] if each.opcode in VIEWS else [name]

    written = results(list(fusion)[-1])
    needed = Counter({name: fusion[name].elements for name in written})
    for name, each in reversed(fusion.items()):
        needed[name] = min(needed[name], each.elements)
        for operand in each.operands:
            needed[operand] += needed[name] * (fusion[operand].elements if each.opcode == "reduce" else 1)
    read = [name for name, each in fusion.items() if each.opcode == "parameter"]
    return sum(needed[name] * fusion[name].item_size for name in written + read)


def kernels(program: str) -> Iterator[tuple[str, int]]:
    """Yield each kernel's kind and result, and the bytes that it moves unless it is a product or attention."""
    computations = parse(program)
    for name, each in (entry := computations["ENTRY"]).items():
        if each.opcode == "custom-call":
            target, epilogue = (re.findall(f'{key}"(.*?)"', each.rest) for key in ("_target=", '"epilogue":'))
            operand = entry[each.operands[0]].shape.partition("[")[0]
            yield f"{' '.join(target + epilogue)} ({operand}) -> {each.shape}", 0
        elif each.opcode == "fusion":
            fusion = computations[re.findall(r"calls=([^,\s]+)", each.rest)[0]]
            if any(part.opcode == "convolution" for part in fusion.values()):
                yield f"convolution -> {each.shape}", 0
            else:
                yield f"{name.strip('%.0123456789')} -> {each.shape}", bytes_moved(fusion)
        elif each.opcode == "copy":
            yield f"copy -> {each.shape}", 2 * each.elements * each.item_size


@click.command()
@click.argument("bundle", type=click.Path(exists=True, path_type=Path))
@click.option("--graph", "name", default="denoiser", show_default=True)
@click.option("--precision")
@click.option("--choose", "wanted", multiple=True, metavar="CANDIDATE", help="By default, each choice's last.")
@click.option("--text", type=click.Path(path_type=Path), help="Write the whole program here.")
def main(bundle: Path, name: str, precision: str | None, wanted: tuple[str, ...], text: Path | None) -> None:
    """List the kernels of one guided 1024 x 1024 picture."""
    opened = Bundle(bundle)
    graph, cells = opened.graphs(precision)[name], 1024 // opened.manifest.latent.scale
    sizes = {
        "rows": 2,
        "batch": 1,
        "tokens": 256,
        "context_tokens": 333,
        "clip_tokens": 77,
        "distinct_tokens": 78,
        "reference_tokens": 1,
        "evaluations": 28,
        "latent_height": cells,
        "latent_width": cells,
    }
    inputs = {key: ([sizes.get(str(dim), dim) for dim in spec.shape], spec.dtype) for key, spec in graph.inputs.items()}
    program = compile_for_h100(read_model(OnnxModel.of(graph, opened.path), gpu=True), inputs, wanted)
    if text:
        text.write_text(program)
    counts, moved = Counter[str](), Counter[str]()
    for kernel, size in kernels(program):
        counts[kernel], moved[kernel] = counts[kernel] + 1, moved[kernel] + size
    for kernel, size in moved.most_common():
        click.echo(f"{counts[kernel]:4} {f'{size / 1e6:.1f} MB' if size else '':>10}  {kernel[:160]}")
    click.echo(f"{counts.total():4} {moved.total() / 1e6:7.1f} MB  in all, outside products and attention")


if __name__ == "__main__":
    main()
