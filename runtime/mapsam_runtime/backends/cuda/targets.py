"""Engine build targets: a TensorRT library and a GPU architecture."""

from contextlib import suppress
from dataclasses import dataclass
from importlib import metadata
from importlib.util import find_spec
from typing import TYPE_CHECKING

from mapsam_runtime.errors import BackendError, InputError

if TYPE_CHECKING:
    from mapsam_runtime.backends.cuda.driver import Gpu

TENSORRT_MODULES = {"tensorrt": "tensorrt", "tensorrt-rtx": "tensorrt_rtx"}  # By backend name
RTX_ARCHITECTURES = (75, 80, 86, 89, 120, 121)
DEFAULT_ARCHITECTURE = 89


@dataclass(frozen=True)
class Target:
    name: str
    architecture: int
    is_optional: bool = False  # Not requested by the user, so a build failure is not an error.

    @property
    def directory_name(self) -> str:
        return f"{self.name}-sm{self.architecture}"


def get_cuda_version(library: str) -> int | None:
    """Returns the CUDA major version of `library`; None for a system package, as on a Jetson."""
    for version in (14, 13, 12):
        with suppress(metadata.PackageNotFoundError):
            metadata.version(f"{library}-cu{version}-libs")
            return version
    return None


def select_target(library: str | None, architecture: int | None) -> Target | None:
    """Resolves --target and --arch. The default is the installed TensorRT, if there is a GPU."""
    libraries = [name for name, module in TENSORRT_MODULES.items() if find_spec(module)]
    gpu = _try_find_gpu() if libraries else None
    if library is None and architecture is None:
        for name in libraries:
            if gpu and (name == "tensorrt" or gpu.architecture in RTX_ARCHITECTURES):
                return Target(name, gpu.architecture, is_optional=True)
        return None
    library = library or "tensorrt-rtx"
    if library not in libraries:
        raise InputError(f"--target {library} is not installed; install mapsam-edge[{library}].")
    if library == "tensorrt":
        if gpu is None or architecture not in (None, gpu.architecture):
            raise InputError(
                "--target tensorrt builds only for a GPU in this computer; use --target "
                "tensorrt-rtx, or omit --target so that the engines are built on first use."
            )
        return Target(library, gpu.architecture)
    architecture = architecture or (gpu.architecture if gpu else DEFAULT_ARCHITECTURE)
    if architecture not in RTX_ARCHITECTURES:
        hint = f"set --arch to one of {RTX_ARCHITECTURES}"
        raise InputError(f"TensorRT-RTX does not build for sm{architecture}; {hint}.")
    return Target(library, architecture)


def validate_driver_version(library: str) -> None:
    if gpu := _try_find_gpu():
        gpu.require_cuda_version(get_cuda_version(library), library)


def _try_find_gpu() -> "Gpu | None":
    try:
        from mapsam_runtime.backends.cuda.driver import find_gpu

        return find_gpu()
    except (ImportError, BackendError):
        return None
