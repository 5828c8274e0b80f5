"""Arrays to and from other libraries: their order and lifetime, on the CUDA double."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch

pytest.importorskip("cuda.core")

from fewstep.errors import RequestError
from tests.doubles import machine
from tests.doubles.cuda import DEFAULT_STREAM
from tests.doubles.dlpack import ForeignArray, HostBuffers

driver = machine.driver
pytestmark = pytest.mark.filterwarnings("ignore:mr.deallocate")  # cuda.core looks for the real driver
PIXELS = np.arange(48, dtype=np.uint8).reshape(1, 4, 4, 3)


@pytest.fixture
def backend(driver, monkeypatch):
    monkeypatch.setattr("fewstep.backends.cuda.dlpack.Buffer", HostBuffers(driver))
    backend = machine.TensorsOnly("cuda:0")
    yield backend
    backend.close()


def finish_default_stream(driver):
    driver.run_until(*driver.end_of(DEFAULT_STREAM))


def waits(driver):
    return [call for call in driver.calls if "Synchronize" in call or "DtoH" in call]


@pytest.mark.parametrize("stream", [None, DEFAULT_STREAM])
def test_a_consumers_stream_waits_for_the_array_and_the_host_does_not(backend, driver, stream):
    exported = backend.to_dlpack(backend.upload(PIXELS))
    capsule = exported.__dlpack__(stream=stream, max_version=(1, 0))
    taken = np.from_dlpack(SimpleNamespace(__dlpack__=lambda **_: capsule))
    assert (exported.shape, exported.dtype, exported.__dlpack_device__()) == (PIXELS.shape, np.uint8, (2, 0))
    assert not waits(driver)
    finish_default_stream(driver)
    np.testing.assert_array_equal(taken, PIXELS)


@machine.with_and_without_pools
def test_an_array_outlives_its_back_end_and_is_freed_with_its_last_holder(backend, driver):
    exported = backend.to_dlpack(backend.upload(PIXELS))
    backend.close()
    taken = torch.from_dlpack(exported.__dlpack__())
    np.testing.assert_array_equal(np.from_dlpack(exported, device="cpu"), PIXELS, strict=True)
    del exported
    assert driver.used == PIXELS.nbytes
    np.testing.assert_array_equal(taken, PIXELS)
    del taken
    assert driver.used == 0


@machine.with_and_without_pools
@pytest.mark.parametrize("closed", [False, True])
def test_memory_is_not_reused_before_the_consumers_queued_work(backend, driver, closed):
    exported, seen = backend.to_dlpack(backend.upload(PIXELS)), []
    exported.__dlpack__()
    address = max(driver.memory)
    driver.submit(DEFAULT_STREAM, lambda: seen.append(driver.view(address, PIXELS.nbytes).tolist()))
    if closed:
        backend.close()
    del exported
    if not closed:
        backend.download(backend.concat([backend.upload(np.zeros_like(PIXELS)) for _ in range(3)]))
    finish_default_stream(driver)
    assert seen == [PIXELS.ravel().tolist()]


def test_a_copy_that_cannot_be_made_is_refused(backend):
    exported = backend.to_dlpack(backend.upload(PIXELS))
    for options in ({"copy": True}, {"dl_device": (2, 1)}, {"dl_device": (1, 0), "copy": False}):
        with pytest.raises(BufferError, match="on cuda:0"):
            exported.__dlpack__(**options)


def test_each_frame_is_read_after_its_writing_and_before_the_next(backend, driver):
    frame, tensors = ForeignArray(driver, PIXELS.shape), []
    for value in range(3):
        frame.fill(value)
        tensors.append(backend.from_dlpack(frame))
    frame.fill(99)
    del frame
    assert not waits(driver)
    finish_default_stream(driver)
    assert [set(backend.download(tensor).flat) for tensor in tensors] == [{0}, {1}, {2}]


@pytest.mark.parametrize(
    ("options", "message"),
    [({"index": 1}, "on cuda:1, and the pipeline is on cuda:0"), ({"view": np.transpose}, "strides.*contiguous")],
)
def test_another_gpu_and_scattered_elements_are_refused(backend, driver, options, message):
    with pytest.raises(RequestError, match=message):
        backend.from_dlpack(ForeignArray(driver, PIXELS.shape, **options))


def test_an_axis_of_one_element_may_have_any_stride(backend, driver):
    frame = ForeignArray(driver, (4, 4, 3), view=lambda array: array[None])
    assert backend.from_dlpack(frame).shape == (1, 4, 4, 3)
