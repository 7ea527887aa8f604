"""Building engines into a bundle. This runs in a subprocess, because TensorRT can crash."""

import shutil
import subprocess
import sys

from mapsam_runtime.backends.cuda.builder import EngineBuilder
from mapsam_runtime.backends.cuda.store import write_bundle_engines
from mapsam_runtime.backends.cuda.targets import Target
from mapsam_runtime.bundle import ENGINES_DIRECTORY, Bundle
from mapsam_runtime.errors import BackendError, describe_cause

_EXIT_BUILD_ERROR = 3  # The last line of standard output is then the error message.


def prebuild_engines(bundle: Bundle, target: Target) -> None:
    """`bundle` must have a valid manifest. On failure the bundle is not modified."""
    arguments = [str(bundle.path), target.name, str(target.architecture)]
    command = [sys.executable, "-m", __name__, *arguments]
    process = subprocess.run(command, capture_output=True, errors="replace")
    if process.returncode:
        shutil.rmtree(bundle.path / ENGINES_DIRECTORY, ignore_errors=True)
        if process.returncode == _EXIT_BUILD_ERROR and process.stdout.strip():
            raise BackendError(process.stdout.splitlines()[-1])
        raise BackendError(f"{target.name} crashed (exit status {process.returncode})")


if __name__ == "__main__":
    bundle_path, target_name, architecture = sys.argv[1:]
    try:
        builder = EngineBuilder(Bundle.open(bundle_path), Target(target_name, int(architecture)))
        builder.call_with_plugin_fallback(write_bundle_engines)
    except Exception as error:
        print(describe_cause(error).encode("ascii", "replace").decode())
        sys.exit(_EXIT_BUILD_ERROR)
