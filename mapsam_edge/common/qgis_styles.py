"""Default layer styles, which QGIS reads from the `layer_styles` table of a GeoPackage."""

from pathlib import Path
from xml.etree import ElementTree

import numpy as np

from mapsam_runtime.model import GeometryType
from mapsam_runtime.vectors.layer_file import append_geometries

# Distinguishable with any colour vision deficiency, and from typical printed map colours.
_COLOURS = (230, 0, 120), (0, 114, 178), (213, 94, 0), (0, 158, 115), (120, 60, 200), (200, 160, 0)

type Symbol = tuple[str, dict[str, str]]  # The QGIS symbol type and its properties

OUTLINE_SYMBOL = "fill", {"style": "no", "outline_color": "90,90,90,255", "outline_style": "dash"}
DANGLE_SYMBOL = "marker", {"color": "255,200,0,255", "outline_color": "0,0,0,255", "size": "2"}


def get_feature_colour(feature_index: int) -> tuple[int, int, int]:
    return _COLOURS[feature_index % len(_COLOURS)]


def build_feature_symbol(geometry_type: GeometryType, feature_index: int) -> Symbol:
    rgb = ",".join(map(str, get_feature_colour(feature_index)))
    match geometry_type:
        case GeometryType.LINES:
            return "line", {"line_color": f"{rgb},255", "line_width": "0.6", "capstyle": "round"}
        case GeometryType.POLYGONS:
            return "fill", {"color": f"{rgb},90", "outline_color": f"{rgb},255"}


def write_styles(path: Path, symbols: dict[str, Symbol]) -> None:
    """Append one style for each item of `symbols`, which is keyed by layer name."""
    text_columns = {
        "f_table_catalog": [""] * len(symbols),
        "f_table_schema": [""] * len(symbols),
        "f_table_name": list(symbols),
        "f_geometry_column": ["geom"] * len(symbols),
        "styleName": list(symbols),
        "styleQML": [_serialise_qml(symbol) for symbol in symbols.values()],
        "styleSLD": [""] * len(symbols),
        "description": [""] * len(symbols),
        "update_time": [f"{np.datetime64('now', 'ms')}Z"] * len(symbols),
    }
    fields = {column: np.array(values, object) for column, values in text_columns.items()}
    fields["useAsDefault"] = np.ones(len(symbols), bool)
    append_geometries(path, "layer_styles", None, None, fields, None)


def _serialise_qml(symbol: Symbol) -> str:
    symbol_type, properties = symbol
    root = element = ElementTree.Element("qgis", version="3.22", styleCategories="Symbology")
    for tag, attributes in (
        ("renderer-v2", {"type": "singleSymbol"}),
        ("symbols", {}),
        ("symbol", {"name": "0", "type": symbol_type, "alpha": "1"}),
        ("layer", {"class": f"Simple{symbol_type.title()}", "enabled": "1"}),
        ("Option", {"type": "Map"}),
    ):
        element = ElementTree.SubElement(element, tag, attributes)
    for key, value in properties.items():
        ElementTree.SubElement(element, "Option", name=key, value=value, type="QString")
    return ElementTree.tostring(root, "unicode")
