"""The part of a back end that moves tensors, for those whose tensors are `DeviceArray`s."""

from collections.abc import Sequence
from typing import Any

from numpy.typing import NDArray

from fewstep.backends.base import Backend
from fewstep.backends.cuda.device import Device, DeviceArray


class CudaBackend(Backend):
    def __init__(self, device: str) -> None:
        self.device = device
        self.index = int(device.removeprefix("cuda:"))
        self.cuda = Device(self.index)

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
        self.cuda.close()
