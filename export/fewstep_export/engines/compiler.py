"""One graph to one engine file, through Polygraphy."""

import logging
import os
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any, BinaryIO

import polygraphy.config
from polygraphy.exception import PolygraphyException
from polygraphy.logger import G_LOGGER

from fewstep.backends.cuda import Device
from fewstep.backends.graphs.joins import join_once
from fewstep.backends.graphs.model import OnnxModel
from fewstep.backends.graphs.upsampling import split_upsampling
from fewstep.backends.tensorrt.library import Library
from fewstep.bundle import Bundle
from fewstep.errors import BackendError
from fewstep.io.caches import read_cache, write_cache
from fewstep.manifest import Graph
from fewstep_export.engines.profiles import Profile
from fewstep_export.engines.targets import Toolchain


def _is_worth_showing(record: logging.LogRecord) -> bool:
    """TensorRT warns of an input that is read only for its shape, as one that gives the number of rows is."""
    return "is unused or used only at compile-time" not in record.getMessage()


logging.getLogger(Library.__module__).addFilter(_is_worth_showing)


def compile_graph(
    toolchain: Toolchain,
    bundle: Bundle,
    graph: Graph,
    profiles: Sequence[Profile],
    destination: Path,
    on_progress: Callable[[str], object] = lambda _: None,
) -> list[str]:
    """Write a graph's engine, and return the build's log with its list of kernels."""
    source = bundle.graph_path(graph)
    library, monitor = toolchain.library, _Monitor()

    def work(stream: BinaryIO) -> bool:
        with _on_device(toolchain.device):  # until the builder's objects are gone, as they hold memory there
            return _compile(toolchain, bundle, graph, profiles, stream, monitor)

    # Python handles Ctrl-C in the main thread, where TensorRT would swallow it inside a callback.
    with library.recording() as log, destination.open("wb") as stream, ThreadPoolExecutor(1) as worker:
        job = worker.submit(work, stream)
        try:
            while wait([job], timeout=0.5).not_done:
                on_progress(monitor.status)
        finally:
            monitor.cancelled.set()
        if not job.result():
            reason = library.explain_failure(
                out_of_memory="Build a smaller size or batch.",
                otherwise="Use another version of TensorRT, or another back end.",
            )
            raise BackendError(f"{library} cannot build {source} for sm{toolchain.target.capability}: {reason}")
        os.fsync(stream.fileno())
    if library.is_rtx:
        return log
    # Only TensorRT-RTX, which may have no GPU to load an engine on, is known to list kernels in its log.
    with _on_device(toolchain.device):
        inspector = library.load_engine(destination).create_engine_inspector()
        layers = inspector.get_engine_information(library.trt.LayerInformationFormat.ONELINE).splitlines()
        del inspector
    return [line for line in log if "LayerType: " not in line] + layers


class _Monitor:
    """A build's progress, and the event that cancels it."""

    def __init__(self) -> None:
        self.status, self.cancelled = "reading the graph", threading.Event()
        self._steps: dict[str, int] = {}

    def for_tensorrt(self, trt: Any) -> Any:
        outer = self

        class Monitor(trt.IProgressMonitor):
            def phase_start(self, phase: str, parent: str | None, steps: int) -> None:
                outer.status, outer._steps[phase] = phase, steps

            def step_complete(self, phase: str, step: int) -> bool:
                outer.status = f"{phase} {step + 1}/{outer._steps[phase]}"
                return not outer.cancelled.is_set()

            def phase_finish(self, phase: str) -> None:
                pass

        return Monitor()


def _compile(
    toolchain: Toolchain, bundle: Bundle, graph: Graph, profiles: Sequence[Profile], stream: BinaryIO, monitor: _Monitor
) -> bool:
    library, target = toolchain.library, toolchain.target
    model = OnnxModel.of(graph, bundle.path)
    if bundle.manifest.precision == "bf16":
        split_upsampling(model)
    if library.is_rtx:  # TensorRT itself has not been seen to fuse it
        join_once(model)
    tools = _polygraphy(library)
    shapes = [tools.Profile() for _ in profiles]
    for shape, profile in zip(shapes, profiles, strict=True):
        for name, spec in graph.inputs.items():
            shape.add(name, *([profile[d][at] if isinstance(d, str) else d for d in spec.shape] for at in range(3)))
    options = {"profiles": shapes, "progress_monitor": monitor.for_tensorrt(library.trt)}

    # Polygraphy would print to standard output what the library's own log already has.
    with G_LOGGER.verbosity(G_LOGGER.CRITICAL + 1), warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)  # it gives even TensorRT-RTX a timing cache
        if not library.is_rtx:
            library.runtime()  # explains an old driver, which the builder would not
        try:
            builder, network = tools.create_network(strongly_typed=True)
            # The parser owns the weights, so it has to outlive the build. It looks for them beside the path given.
            parser = library.trt.OnnxParser(network, library.logger)
            if not parser.parse(model.proto.SerializeToString(), str(model.weights_path or model.path)):
                return False
            _require_device_tensors(network)
            if library.is_rtx:
                from polygraphy.backend.tensorrt_rtx import CreateConfigRTX

                capabilities = [divmod(target.capability, 10)]
                config = CreateConfigRTX(compute_capabilities=capabilities, **options)(builder, network)
            else:
                config = tools.CreateConfig(**options)(builder, network)
        except PolygraphyException as error:
            library.logger.log(library.trt.ILogger.ERROR, str(error))
            return False
        _allow_unfused_attention(library.trt, network)
        config.clear_flag(library.trt.BuilderFlag.TF32)  # what a graph keeps in fp32, it needs in fp32
        with _timing_cache(toolchain, config):
            return _build_to_stream(library.trt, builder, network, config, stream)


def _polygraphy(library: Library) -> Any:
    """Import Polygraphy's TensorRT module, which settles on one library when it is first imported."""
    polygraphy.config.USE_TENSORRT_RTX = library.is_rtx
    from polygraphy.backend import trt as tools
    from polygraphy.backend.trt import util

    if util.trt.Builder is not library.trt.Builder:
        raise BackendError(f"This process has built with another TensorRT than {library}. Build in a new process.")
    util.TRT_LOGGER = library.logger
    return tools


def _require_device_tensors(network: Any) -> None:
    """TensorRT wants a tensor whose values decide a shape in host memory, and the back end keeps none there."""
    tensors = [*map(network.get_input, range(network.num_inputs)), *map(network.get_output, range(network.num_outputs))]
    if names := [tensor.name for tensor in tensors if tensor.is_shape_tensor]:
        raise BackendError(
            f"The values of {names[0]} decide a shape, which engines do not allow. Use another back end."
        )


def _allow_unfused_attention(trt: Any, network: Any) -> None:
    """Where a GPU has no fused kernel, make a slower engine and report it. TensorRT would fail the build."""
    for layer in network:
        if layer.type == trt.LayerType.ATTENTION_INPUT:
            layer.__class__ = trt.IAttentionInputLayer  # how the bindings cast
            layer.attention.decomposable = True


@contextmanager
def _on_device(index: int | None) -> Iterator[None]:
    if index is None:
        yield
    else:
        with closing(Device(index)) as device, device.current():
            yield


@contextmanager
def _timing_cache(toolchain: Toolchain, config: Any) -> Iterator[None]:
    """Reuse the kernel timings of earlier builds on this kind of GPU. TensorRT-RTX times nothing."""
    if toolchain.library.is_rtx:
        yield
        return
    name = f"tensorrt/{toolchain.target.key}.timings"
    cache = config.create_timing_cache(read_cache(name))
    if cache is None or not config.set_timing_cache(cache, ignore_mismatch=False):
        cache = config.create_timing_cache(b"")
        config.set_timing_cache(cache, ignore_mismatch=False)
    yield
    write_cache(name, bytes(cache.serialize()))


def _build_to_stream(trt: Any, builder: Any, network: Any, config: Any, stream: BinaryIO) -> bool:
    """Polygraphy's own builder would hold a second copy of the engine in memory."""
    failures: list[OSError] = []

    class Writer(trt.IStreamWriter):
        def write(self, data: bytes) -> int:
            try:
                return stream.write(data)
            except OSError as error:  # TensorRT would print it and go on
                failures.append(error)
                return -1

    built = builder.build_serialized_network_to_stream(network, config, Writer())
    if failures:
        raise failures[0]
    stream.flush()
    return built
