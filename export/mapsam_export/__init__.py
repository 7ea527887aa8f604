"""Exports a merged network as a checked bundle. The network is passed in, never imported."""

import mapsam_runtime  # noqa: F401  (disables OpenVINO's telemetry before it loads)
