"""What TensorRT made of a graph, read from its own description of the engine."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from fewstep.manifest.engines import Kernels

_LAYER = re.compile(r"Name: (?P<name>.*?), LayerType: (?P<kind>\w+), Inputs: (?P<inputs>.*?), (?:Constants|Outputs): ")
_REGION = re.compile(r"^Name: .*?(_myl\d+_)\d+, LayerType")
_DATATYPE = r"Datatype: [^,}]*?\b"
# Narrowest first, with the spellings of TensorRT's compiler and of its other layers.
_TYPES = {"fp8": "FP8", "int8": "(Int8|INT8)", "fp16": "(Half|FP16)", "bf16": "(BFloat16|BF16)", "fp32": "(Float|FP32)"}
_NOT_KERNELS = {"signal", "wait", "shape_call", "reshape", "noop", "constant"}
_PRODUCTS = re.compile(r"gemm|fusion|correlation|conv", re.IGNORECASE)


class Kernel(NamedTuple):
    name: str
    kind: str
    precision: str  # of its narrowest input; the others feed work that was fused after a product

    @property
    def is_attention(self) -> bool:
        return "_mha" in self.name

    @property
    def is_product(self) -> bool:
        # TensorRT names a kernel that it generates after the operations in it; Fc is a matrix product.
        return not self.is_attention and bool(_PRODUCTS.search(self.kind) or re.match(r"__myl_\w*?Fc", self.name))


def list_kernels(lines: Iterable[str]) -> Iterator[Kernel]:
    """Yield the kernels in a verbose build log, or in the engine inspector's one-line format."""
    for line in lines:
        if (layer := _LAYER.search(line)) and layer["kind"].lower() not in _NOT_KERNELS:
            types = (name for name, words in _TYPES.items() if re.search(_DATATYPE + words, layer["inputs"]))
            precision = next(types, "other")
            yield Kernel(layer["name"], layer["kind"], precision)


def count_kernels(lines: Sequence[str]) -> Kernels:
    """Count the kernels of an engine's first profile."""
    # The compiler numbers the regions that it takes over, and marks only the tensors at their edges with a profile.
    later = {"[profile "} | {region for line in lines if "[profile " in line for region in _REGION.findall(line)}
    kernels = list(list_kernels(line for line in lines if not any(mark in line for mark in later)))
    return Kernels(
        total=len(kernels),
        products=dict(Counter(kernel.precision for kernel in kernels if kernel.is_product).most_common()),
        attention=dict(Counter(kernel.precision for kernel in kernels if kernel.is_attention).most_common()),
    )


def scratch_bytes(lines: Iterable[str]) -> int:
    """Return the activation memory of the profile that needs most."""
    found = (re.match(r"Total Activation Memory: (\d+)", line) for line in lines)
    return max((int(match[1]) for match in found if match), default=0)
