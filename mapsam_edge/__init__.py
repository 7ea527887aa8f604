"""Segments features such as roads, railways and vineyards in scanned historical maps."""

import lazy_loader

from mapsam_edge.common.optional_dependencies import require_extra
from mapsam_runtime.errors import MapSamError

# __init__.pyi lists the public names. Each is imported on first access, because PyTorch is an
# optional dependency and `--help` must not import any large library.
_import_attribute, _, _lazy_names = lazy_loader.attach_stub(__name__, __file__)
__all__ = ["MapSamError", *_lazy_names]


def __getattr__(name: str) -> object:
    with require_extra(name if name in ("serve", "studio") else "export", f"`{name}`"):
        return _import_attribute(name)
