"""The CUDA driver, through cuda-bindings: the GPU, its primary context, and memory allocation."""

import ctypes
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
from cuda.bindings import driver

from mapsam_runtime.arrays import Array
from mapsam_runtime.errors import BackendError, BackendErrorReason, OutOfGpuMemoryError

_MIN_DRIVER_VERSIONS = {12: "525 or later", 13: "580 or later"}  # By CUDA major version


def unwrap_result(result: tuple[Any, ...]) -> Any:
    """Returns the value of a driver call's (status, value) tuple, or raises for its status."""
    status, *values = result
    if status == driver.CUresult.CUDA_ERROR_OUT_OF_MEMORY:
        raise OutOfGpuMemoryError
    if status != driver.CUresult.CUDA_SUCCESS:
        raise BackendError(f"the CUDA driver reports {status.name}")
    return values[0] if values else None


@dataclass(frozen=True)
class Gpu:
    name: str
    architecture: int  # 89 for compute capability 8.9
    driver_version: int  # 12040 for a driver that supports CUDA 12.4

    def __str__(self) -> str:
        return f"{self.name} (sm{self.architecture}, CUDA {self.driver_version})"

    def require_cuda_version(self, major_version: int | None, library: str) -> None:
        """Raises if the driver is too old for `library`, whose own errors omit the cause."""
        if major_version is None or self.driver_version >= 1000 * major_version:
            return
        hint = f"update the driver to {_MIN_DRIVER_VERSIONS.get(major_version, 'the latest')}"
        if major_version > 12 and self.driver_version >= 12000:
            extra_name = "tensorrt-rtx-cuda12" if library == "tensorrt-rtx" else "tensorrt-cuda12"
            hint += f', or install ".[{extra_name}]" in a new environment'
        raise BackendError(
            f"this {library} is built for CUDA {major_version}, and the NVIDIA driver supports "
            f"only {self.driver_version // 1000}.{self.driver_version % 1000 // 10}; {hint}",
            BackendErrorReason.DRIVER_TOO_OLD,
        )


def find_gpu() -> Gpu:
    """Returns the first visible GPU. Must precede TensorRT calls, which crash without a driver."""
    try:
        (status,) = driver.cuInit(0)
    except (RuntimeError, OSError) as error:
        raise BackendError("there is no NVIDIA driver", BackendErrorReason.NO_GPU) from error
    if status == driver.CUresult.CUDA_ERROR_NO_DEVICE:
        raise BackendError("there is no NVIDIA GPU", BackendErrorReason.NO_GPU)
    unwrap_result((status,))
    device = unwrap_result(driver.cuDeviceGet(0))
    major_version, minor_version = (
        unwrap_result(driver.cuDeviceGetAttribute(attribute, device))
        for attribute in (
            driver.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR,
            driver.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR,
        )
    )
    gpu_name = unwrap_result(driver.cuDeviceGetName(128, device)).split(b"\0")[0].decode()
    driver_version = unwrap_result(driver.cuDriverGetVersion())
    return Gpu(gpu_name, 10 * major_version + minor_version, driver_version)


@cache
def _retain_primary_context() -> Any:
    find_gpu()
    return unwrap_result(driver.cuDevicePrimaryCtxRetain(unwrap_result(driver.cuDeviceGet(0))))


@contextmanager
def use_primary_context() -> Iterator[None]:
    """Makes the primary context, which PyTorch and CuPy also use, current in the calling thread."""
    unwrap_result(driver.cuCtxPushCurrent(_retain_primary_context()))
    try:
        yield
    finally:
        driver.cuCtxPopCurrent()


def _release_handle(destructor: Any, handle: Any) -> None:
    with use_primary_context():
        destructor(handle)


def register_finaliser(owner: object, destructor: Any, handle: Any) -> None:
    """Calls `destructor(handle)` when `owner` is collected. At exit the driver frees `handle`."""
    weakref.finalize(owner, _release_handle, destructor, handle).atexit = False


class DeviceMemory:
    def __init__(self, byte_count: int) -> None:
        self.device_pointer = int(unwrap_result(driver.cuMemAlloc(max(1, byte_count))))
        register_finaliser(self, driver.cuMemFree, self.device_pointer)


def allocate_pinned_memory(byte_count: int) -> Array:
    """Returns page-locked host memory as uint8, which allows copies to overlap with compute."""
    host_pointer = int(unwrap_result(driver.cuMemHostAlloc(max(1, byte_count), 0)))
    memory = (ctypes.c_byte * byte_count).from_address(host_pointer)
    register_finaliser(memory, driver.cuMemFreeHost, host_pointer)
    return np.frombuffer(memoryview(memory), np.uint8)


def synchronise_context() -> None:
    with use_primary_context():
        unwrap_result(driver.cuCtxSynchronize())
