"""The bundle format: a directory of ONNX graphs and check tensors, described by a manifest."""

import json
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import msgspec
import numpy as np

from mapsam_runtime.arrays import Array
from mapsam_runtime.errors import BundleError, describe_cause
from mapsam_runtime.files import StrPath, hash_file, hash_json, write_json
from mapsam_runtime.model import Model, Stage

FORMAT = "mapsam-edge bundle"
FORMAT_VERSION = 2
MANIFEST_FILENAME = "manifest.json"
CHECK_TENSORS_FILENAME = "check.npz"
ENGINES_DIRECTORY = "engines"

_HEADER_KEYS = {"format", "format_version", "sha256"}
_REPAIR_HINT = "copy the whole bundle again, or repeat the export"


class Manifest(msgspec.Struct, frozen=True):
    """The content of manifest.json, excluding `_HEADER_KEYS`."""

    model: Model
    stages: Sequence[Stage]
    source: dict[str, Any]  # Descriptive metadata about the model's training and export
    files: dict[str, str]  # Relative path -> SHA-256


@dataclass(frozen=True)
class Bundle:
    path: Path
    model: Model
    stages: Sequence[Stage]
    files: dict[str, str]
    source: dict[str, Any]
    sha256: str = ""  # The bundle's ID: the hash of the manifest, which lists all file hashes.

    @classmethod
    def open(cls, path: StrPath) -> Self:
        """Reads the manifest, and verifies the hashes of the manifest and of every listed file."""
        directory = Path(path).absolute()
        document = _read_manifest_json(directory)
        # Hash the stored JSON, so that adding a field to `Model` invalidates no existing bundle.
        sha256 = hash_json({key: document[key] for key in document.keys() - _HEADER_KEYS})
        manifest = _parse_manifest(document) if sha256 == document.get("sha256") else None
        if manifest is None:
            manifest_path = directory / MANIFEST_FILENAME
            raise BundleError(f"this file has been changed; {_REPAIR_HINT}.", path=manifest_path)
        bundle = cls(directory, sha256=sha256, **msgspec.structs.asdict(manifest))
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(bundle._verify_file, bundle.files))
        return bundle

    @classmethod
    def write_manifest(
        cls, directory: Path, model: Model, stages: Sequence[Stage], source: dict[str, Any]
    ) -> Self:
        """Writes the manifest for the files that are currently in `directory`."""
        files = {
            path.relative_to(directory).as_posix(): hash_file(path)
            for path in sorted(directory.rglob("*"))
            if path.is_file() and path.name != MANIFEST_FILENAME
        }
        # msgspec rejects subclasses of float, such as `numpy.float64`.
        content = msgspec.to_builtins(Manifest(model, stages, source, files), enc_hook=float)
        sha256 = hash_json(content)
        header = {"format": FORMAT, "format_version": FORMAT_VERSION, "sha256": sha256}
        write_json(directory / MANIFEST_FILENAME, header | content)
        return cls(directory, model, stages, files, source, sha256)

    def get_graph_path(self, stage: Stage, variant: str) -> Path:
        return self.path / stage.graphs.get(variant, stage.graphs["fp32"])

    def has_variant(self, variant: str) -> bool:
        return any(variant in stage.graphs for stage in self.stages)

    def load_check_tensors(self) -> dict[str, Array]:
        """Returns the check tiles and every stage's FP32 outputs for them, by tensor name."""
        with np.load(self.path / CHECK_TENSORS_FILENAME) as archive:
            return dict(archive)

    def _verify_file(self, relative_path: str) -> None:
        path = self.path / relative_path
        try:
            sha256 = hash_file(path)
        except OSError as error:
            reason = f"this bundle file is missing or unreadable ({describe_cause(error)})"
            raise BundleError(f"{reason}; {_REPAIR_HINT}.", path=path) from error
        if sha256 != self.files[relative_path]:
            raise BundleError(f"{path}: this file has been changed or truncated; {_REPAIR_HINT}.")


def is_bundle(directory: Path) -> bool:
    """Whether `directory` has a manifest that contains `FORMAT`. No hash is verified."""
    try:
        return FORMAT.encode() in (directory / MANIFEST_FILENAME).read_bytes()
    except OSError:
        return False


def _parse_manifest(document: dict[str, Any]) -> Manifest | None:
    """Returns None if `document` does not match the schema."""
    try:
        if document["format_version"] == 1:
            document["model"]["features"] = [document["model"]["feature"]]
        return msgspec.convert(document, Manifest)
    except (KeyError, TypeError, msgspec.ValidationError):
        return None


def _read_manifest_json(directory: Path) -> dict[str, Any]:
    if not directory.exists():
        raise BundleError(f"{directory}: there is no such bundle; check the path.")
    if not is_bundle(directory):
        raise BundleError(
            f"{directory}: this is not a bundle, as it has no mapsam-edge {MANIFEST_FILENAME}; "
            "pass the directory that `mapsam-edge export` wrote."
        )
    path = directory / MANIFEST_FILENAME
    try:
        document: dict[str, Any] = json.loads(path.read_bytes())
        is_newer_format = document["format_version"] > FORMAT_VERSION
    except (ValueError, KeyError, TypeError) as error:
        raise BundleError(f"this file is corrupt; {_REPAIR_HINT}.", path=path) from error
    if is_newer_format:
        raise BundleError(
            f"{directory}: this bundle has the newer format {document['format_version']}, and this "
            f"program reads up to {FORMAT_VERSION}; upgrade mapsam-edge."
        )
    return document
