"""The part of a back end that moves tensors, for those whose tensors are `DeviceArray`s."""

import weakref
from collections.abc import Sequence
from typing import Any

from numpy.typing import NDArray

from fewstep.backends.base import Backend, Program
from fewstep.backends.cuda.device import Device, DeviceArray
from fewstep.backends.gpus import device_index


class CudaBackend(Backend):
    def __init__(self, device: str) -> None:
        self.device = device
        self.index = device_index(device)
        self.cuda = Device(self.index)
        self.programs: set[Any] = set()  # each removes itself as it closes
        # Also for a back end that is dropped, or still open at exit: native objects must go in a certain order.
        self._release = weakref.finalize(self, _release, self.programs, self.cuda)

    def upload(self, array: NDArray[Any]) -> DeviceArray:
        with self.cuda.current():
            return self.cuda.upload(array)

    def download(self, tensor: DeviceArray) -> NDArray[Any]:
        with self.cuda.current():
            return self.cuda.download(tensor)

    def concat(self, tensors: Sequence[DeviceArray]) -> DeviceArray:
        first = tensors[0]
        if len(tensors) == 1:
            return first
        with self.cuda.current():
            joined = self.cuda.empty((sum(tensor.shape[0] for tensor in tensors), *first.shape[1:]), first.dtype)
            at = 0
            for tensor in tensors:
                self.cuda.copy(tensor, joined.rows(at, at + tensor.shape[0]))
                at += tensor.shape[0]
        return joined

    def rows(self, tensor: DeviceArray, start: int, stop: int) -> DeviceArray:
        return tensor.rows(start, stop)

    def peak_memory(self) -> int:
        with self.cuda.current():
            return self.cuda.peak_memory()

    def close(self) -> None:
        self._release()


def _release(programs: set[Program], cuda: Device) -> None:
    for program in list(programs):
        program.close()
    cuda.close()
