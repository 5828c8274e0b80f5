"""Allocating for one stream, where memory can be reused as soon as its last use has been queued."""

import ctypes
from collections import defaultdict
from typing import Any
from weakref import WeakValueDictionary

import numpy as np
from cuda.bindings import driver
from numpy.typing import NDArray

from fewstep.backends.cuda.calls import OutOfMemory, attempt, call

# Without a pool, freed blocks are kept for reuse until they pass this many bytes and a new size is asked for.
MAX_CACHED_BYTES = 256 * 2**20
# Enough for what a request uploads ahead of the device. One draw of SD3's noise at 1024 x 1024 takes 1 MB.
STAGING_BYTES = 32 * 2**20


def open_allocator(index: int, stream: Any) -> "Pool | BlockCache":
    """Windows' TCC driver and some virtual GPUs have no pools."""
    supported = driver.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED
    has_pools = call("cuDeviceGetAttribute", supported, call("cuDeviceGet", index))
    return Pool(index, stream) if has_pools else BlockCache(stream)


class Pool:
    """CUDA's stream-ordered allocator."""

    def __init__(self, index: int, stream: Any) -> None:
        properties = driver.CUmemPoolProps()
        properties.allocType = driver.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
        properties.location.type = driver.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
        properties.location.id = index
        self._pool, self._stream = call("cuMemPoolCreate", properties), stream
        # By default a pool gives its memory back at every synchronization.
        threshold = driver.CUmemPool_attribute.CU_MEMPOOL_ATTR_RELEASE_THRESHOLD
        call("cuMemPoolSetAttribute", self._pool, threshold, driver.cuuint64_t(2**64 - 1))

    def allocate(self, size: int) -> int:
        return int(call("cuMemAllocFromPoolAsync", size, self._pool, self._stream))

    def free(self, address: int) -> None:
        call("cuMemFreeAsync", address, self._stream)

    def trim(self) -> None:
        call("cuStreamSynchronize", self._stream)
        call("cuMemPoolTrimTo", self._pool, 0)

    def close(self) -> None:
        """What is still allocated stays valid until it is given to cuMemFree."""
        attempt("cuMemPoolDestroy", self._pool)


class BlockCache:
    """Plain allocations. Freeing one waits for the device, so it is kept for the next array of its size."""

    def __init__(self, stream: Any) -> None:
        self._stream = stream
        self._sizes: dict[int, int] = {}  # by address
        self._cached: defaultdict[int, list[int]] = defaultdict(list)  # by size

    def allocate(self, size: int) -> int:
        if blocks := self._cached.get(size):
            return blocks.pop()
        if sum(each * len(blocks) for each, blocks in self._cached.items()) > MAX_CACHED_BYTES:
            self.trim()
        try:
            address = int(call("cuMemAlloc", size))
        except OutOfMemory:
            self.trim()
            address = int(call("cuMemAlloc", size))
        self._sizes[address] = size
        return address

    def free(self, address: int) -> None:
        self._cached[self._sizes[address]].append(address)

    def trim(self) -> None:
        call("cuStreamSynchronize", self._stream)
        while self._cached:
            for address in self._cached.popitem()[1]:
                del self._sizes[address]
                call("cuMemFree", address)

    def close(self) -> None:
        """Nothing is held after `trim`."""


class Staging:
    """Page-locked host memory. CUDA may wait for the stream before it uploads from any other kind."""

    def __init__(self) -> None:
        self._address, self._used = int(call("cuMemHostAlloc", STAGING_BYTES, 0)), 0
        self._memory = np.ctypeslib.as_array((ctypes.c_byte * STAGING_BYTES).from_address(self._address))
        self._copies: WeakValueDictionary[int, NDArray[Any]] = WeakValueDictionary()  # by offset

    def copy(self, array: NDArray[Any]) -> NDArray[Any]:
        """Return a contiguous copy, page-locked if it fits. That memory is reused once all copies are dropped."""
        start = self._used if self._copies else 0
        if not 0 < array.nbytes <= STAGING_BYTES - start:
            return np.array(array, order="C")
        self._used = start + array.nbytes + -array.nbytes % 256
        staged = self._copies[start] = np.ndarray(array.shape, array.dtype, self._memory, start)
        staged[...] = array
        return staged

    def close(self) -> None:
        """The stream must be idle."""
        attempt("cuMemFreeHost", self._address)
