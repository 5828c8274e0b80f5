"""A strict test double of TensorRT's runtime, on the CUDA double. Its "engines" run their graphs with onnxruntime.

It enforces what NvInferRuntime.h and the developer guide require of callers. Enumerations are the real bindings'.
"""

import functools
import json
import weakref
from types import SimpleNamespace

import numpy as np
import onnxruntime as ort
import tensorrt_rtx as real

from tests.doubles.cuda import POISON


def compile_graph(toolchain, bundle, graph, profiles, destination, on_progress):
    """Stand in for the compiler."""
    on_progress("standing in")
    shapes = [
        {
            name: [[profile[dim][at] if isinstance(dim, str) else dim for dim in spec.shape] for at in (0, 2)]
            for name, spec in graph.inputs.items()
        }
        for profile in profiles
    ]
    scratch = graph.model.size * len(profiles)  # any size that differs between engines
    plan = {
        "version": toolchain.library.version,
        "model": str(bundle.graph_path(graph)),
        "weights": str(bundle.path(graph.weights or graph.model).parent),
        "types": {name: spec.dtype for name, spec in (graph.inputs | graph.outputs).items()},
        "outputs": list(graph.outputs),
        "dimensions": {name: spec.shape for name, spec in graph.inputs.items()},
        "profiles": shapes,
        "scratch": scratch,
    }
    destination.write_text(json.dumps(plan))
    return [f"Total Activation Memory: {scratch} bytes"]


@functools.lru_cache(32)
def _session(model, weights):
    options = ort.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    options.add_session_config_entry("session.model_external_initializers_file_folder_path", weights)
    options.add_session_config_entry("session.x64quantprecision", "1")  # or int8 saturates on a CPU without VNNI
    return ort.InferenceSession(model, options)


class TensorRTDouble:
    """Stands in for the module `tensorrt`, or `tensorrt_rtx`."""

    ILogger = real.ILogger
    ComputeCapability = real.ComputeCapability
    ExecutionContextAllocationStrategy = real.ExecutionContextAllocationStrategy

    def __init__(self, driver, *, rtx):
        self.driver, self.rtx, self.__version__ = driver, rtx, "1.7.0" if rtx else "11.4.0"
        self.alive = weakref.WeakSet()
        self.violations = []  # found in destructors, which cannot raise
        self.contexts_made = self.enqueues = self.compilations = 0
        self.capturable, self.failing = True, set()
        self.distort = lambda model, outputs: outputs
        if rtx:
            self.CudaGraphStrategy = real.CudaGraphStrategy
            self.DynamicShapesKernelSpecializationStrategy = real.DynamicShapesKernelSpecializationStrategy

    def Runtime(self, logger):
        self.logger = logger
        return Runtime(self)

    def called(self, method):
        """Check that a call may be made now, and return whether it is to succeed."""
        assert self.driver.contexts, f"{method} needs the engine's device to be current"
        assert self.driver.recording is None or method == "execute_async_v3", f"{method} during a capture"
        if method in self.failing:
            self.logger.log(real.ILogger.ERROR, f"{method} was told to fail")
        return method not in self.failing and not self.driver.fault

    def of_kind(self, kind):
        return [each for each in self.alive if isinstance(each, kind)]


class Runtime:
    def __init__(self, trt):
        self._trt = trt

    def deserialize_cuda_engine(self, serialized):
        plan = json.loads(bytes(memoryview(serialized)))
        assert plan["version"] == self._trt.__version__, "an engine of another version was not refused beforehand"
        return ICudaEngine(self._trt, plan) if self._trt.called("deserialize_cuda_engine") else None


class ICudaEngine:
    def __init__(self, trt, plan):
        self._trt, self._plan, self._configs = trt, plan, weakref.WeakSet()
        self.device_memory_size_v2 = plan["scratch"]
        trt.alive.add(self)

    def create_runtime_config(self):
        config = (RtxRuntimeConfig if self._trt.rtx else IRuntimeConfig)(self._trt)
        self._configs.add(config)
        return config

    def create_execution_context(self, config):
        assert config in self._configs
        assert config._strategy == real.ExecutionContextAllocationStrategy.USER_MANAGED
        return IExecutionContext(self, config) if self._trt.called("create_execution_context") else None

    def __del__(self):
        if self._configs or not self._trt.driver.contexts:
            self._trt.violations.append("an engine was destroyed before its configuration, or off its device")


class IRuntimeConfig:
    __slots__ = ("__weakref__", "_cache", "_strategy", "_trt")

    def __init__(self, trt):
        self._trt, self._strategy, self._cache = trt, None, None

    def set_execution_context_allocation_strategy(self, strategy):
        self._strategy = strategy


class RtxRuntimeConfig(IRuntimeConfig):
    __slots__ = ("cuda_graph_strategy", "dynamic_shapes_kernel_specialization_strategy")

    def create_runtime_cache(self):
        return IRuntimeCache()

    def set_runtime_cache(self, cache):
        self._cache = weakref.ref(cache)
        return True


class IRuntimeCache:
    def __init__(self):
        self._kernels = set()

    def serialize(self):
        return memoryview("\n".join(self._kernels).encode())

    def deserialize(self, blob):
        self._kernels = set(blob.decode().splitlines())
        return True


class IExecutionContext:
    def __init__(self, engine, config):
        # As in the bindings, a context keeps its engine alive but not its configuration.
        self._engine, self._config, self._trt, self._plan = engine, weakref.ref(config), engine._trt, engine._plan
        self.active_optimization_profile = 0
        self._shapes, self._addresses, self._scratch, self._captured = {}, {}, None, {}
        # What queued work sees of the context.
        self._state = SimpleNamespace(alive=True, changes=0, flushed=None, pending=0)
        self._trt.alive.add(self)
        self._trt.contexts_made += 1

    def set_optimization_profile_async(self, index, stream):
        if not self._changed("set_optimization_profile_async") or index >= len(self._plan["profiles"]):
            raise RuntimeError("Error in set optimization profile async.")
        self._trt.driver.submit(stream, lambda: None)
        self.active_optimization_profile, self._shapes = index, {}
        return True

    def set_input_shape(self, name, shape):
        low, high = self._plan["profiles"][self.active_optimization_profile][name]
        assert all(a <= size <= b for a, size, b in zip(low, shape, high, strict=True)), "outside the profile"
        assert not self._state.pending, "a shape changed while the context was running"
        self._shapes = {key: dims for key, dims in self._shapes.items() if key not in self._plan["outputs"]}
        self._shapes[name] = tuple(shape)
        return self._changed("set_input_shape")

    def get_tensor_shape(self, name):
        if name not in self._shapes:
            inputs = {key: np.zeros(self._shapes[key], self._plan["types"][key]) for key in self._plan["profiles"][0]}
            # TensorRT requires dimensions of one name to be equal, where onnxruntime would broadcast.
            sizes = {
                pair
                for key, dims in self._plan["dimensions"].items()
                for pair in zip(dims, inputs[key].shape, strict=True)
            }
            assert len(sizes) == len(dict(sizes)), f"dimensions of one name differ: {sizes}"
            try:
                outputs = _session(self._plan["model"], self._plan["weights"]).run(self._plan["outputs"], inputs)
            except Exception:
                self._trt.logger.log(real.ILogger.ERROR, "the input shapes do not agree")
                return _NoDims()
            self._shapes |= {key: array.shape for key, array in zip(self._plan["outputs"], outputs, strict=True)}
        return real.Dims(self._shapes[name])

    def set_tensor_address(self, name, address):
        assert address > 0
        assert address % 256 == 0
        self._addresses[name] = address
        return self._changed("set_tensor_address")

    def set_device_memory(self, address, size):
        assert address % 256 == 0
        assert size >= self._plan["scratch"]
        self._changed("set_device_memory")
        self._scratch = address, size

    def execute_async_v3(self, stream):
        trt, state, plan, config = self._trt, self._state, self._plan, self._config()
        driver, capturing = trt.driver, trt.driver.recording is not None
        assert config is not None, "the configuration must outlive the context"
        assert not capturing or state.flushed == state.changes, "a capture needs one run after each change"
        if not trt.called("execute_async_v3"):
            return False
        if capturing and not trt.capturable:
            driver.invalidated = True
            return False
        if trt.rtx:
            assert not capturing, "TensorRT-RTX was asked to capture for itself"
            assert config.cuda_graph_strategy == real.CudaGraphStrategy.WHOLE_GRAPH_CAPTURE
            kernels, kernel = config._cache()._kernels, str(sorted(self._shapes.items()))
            trt.compilations += kernel not in kernels
            kernels.add(kernel)
        tensors = {name: (self._addresses[name], self._shapes[name], dtype) for name, dtype in plan["types"].items()}
        scratch, changes = self._scratch, state.changes
        if trt.rtx:  # at worst, it finds its own CUDA graph by the inputs and outputs alone
            scratch = self._captured.setdefault(str(tensors), scratch)

        def array(name):
            address, shape, dtype = tensors[name]
            return driver.view(address, int(np.prod(shape)) * np.dtype(dtype).itemsize).view(dtype).reshape(shape)

        def on_launch():
            assert state.changes == changes, "a CUDA graph was launched after its context changed"
            state.pending += 1

        def work():
            assert state.alive, "a context was destroyed before its work had run"
            state.pending -= 1
            driver.view(*scratch)[:] = POISON
            outputs = _session(plan["model"], plan["weights"]).run(
                plan["outputs"], {name: array(name) for name in plan["profiles"][0]}
            )
            for name, result in zip(plan["outputs"], trt.distort(plan["model"], outputs), strict=True):
                np.copyto(array(name), result)

        work.on_launch = on_launch
        state.flushed, state.pending = changes, state.pending + (not capturing)
        trt.enqueues += 1
        driver.submit(stream, work)
        return True

    def _changed(self, method):
        self._state.changes += 1
        return self._trt.called(method)

    def __del__(self):
        self._state.alive = False
        if self._config() is None or not self._trt.driver.contexts:
            self._trt.violations.append("a context was destroyed after its configuration, or off its device")


class _NoDims:
    def __len__(self):
        return -1
