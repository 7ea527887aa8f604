"""Packs `benchmarks.gpu` for a Linux machine that has PyTorch and nvcc, and no network.

    python -m benchmarks.pack_gpu DIRECTORY [--python 3.12] [--installed FILE] [--plugin]

FILE is that machine's `pip freeze`, whose packages are excluded. Run `sh DIRECTORY/run.sh` on it.
"""

import argparse
import re
import shutil
import subprocess
import sys
from pathlib import Path

REPOSITORY_ROOT = Path(__file__).parents[1]
SOURCE_DIRECTORIES = "benchmarks", "export", "kernels", "mapsam_edge", "runtime", "tests/kernels"
LIBRARIES = [
    "filelock", "lazy-loader", "msgspec", "opencv-python-headless", "pillow", "platformdirs",
    "rasterio", "safetensors", "scipy", "segment-anything", "shapely", "tifffile",
]  # fmt: skip
PLUGIN_LIBRARIES = ["tensorrt-lean-cu13-bindings", "tensorrt-lean-cu13-libs"]
RUN_SCRIPT = """#!/bin/sh
cd "$(dirname "$0")" || exit
python -m pip install --quiet --no-index --no-deps --target libraries wheels/*.whl
PYTHONPATH=libraries exec python -m benchmarks.gpu "$@"
"""


def parse_package_name(requirement):
    return re.match(r"[\w.-]*", requirement.strip())[0].lower().replace("-", "_")


def download_wheels(wheel_directory, package_names, python_version, installed_packages):
    command = [sys.executable, "-m", "pip", "download", "--quiet", "--only-binary", ":all:"]
    command += ["--dest", wheel_directory, "--python-version", python_version]
    command += [f"--platform=manylinux_2_{glibc}_x86_64" for glibc in (17, 24, 26, 27, 28)]
    subprocess.run([*command, *package_names], check=True)
    excluded_packages = {"numpy", *installed_packages}  # NumPy is installed with PyTorch.
    for wheel_path in wheel_directory.iterdir():
        if parse_package_name(wheel_path.name.split("-")[0]) in excluded_packages:
            wheel_path.unlink()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--python", default="3.12")
    parser.add_argument("--installed", type=Path)
    parser.add_argument("--plugin", action="store_true", help="Add TensorRT's lean runtime.")
    parser.add_argument("--no-wheels", action="store_true")
    options = parser.parse_args()
    pack_directory, ignore_caches = options.directory, shutil.ignore_patterns("__pycache__")
    for subdirectory in SOURCE_DIRECTORIES:
        shutil.copytree(
            REPOSITORY_ROOT / subdirectory, pack_directory / subdirectory, ignore=ignore_caches
        )
    (pack_directory / "run.sh").write_text(RUN_SCRIPT, newline="\n")
    if not options.no_wheels:
        requirements = options.installed.read_text().splitlines() if options.installed else []
        installed_names = set(map(parse_package_name, requirements))
        package_names = LIBRARIES + PLUGIN_LIBRARIES * options.plugin
        download_wheels(pack_directory / "wheels", package_names, options.python, installed_names)
    total_bytes = sum(path.stat().st_size for path in pack_directory.rglob("*") if path.is_file())
    print(f"Packed {total_bytes / 1e6:.0f} MB into {pack_directory}.")
