"""Runs a bundle on a sheet and writes the results. This package never imports PyTorch."""

import os

# Both libraries send telemetry unless these variables are set before they are imported.
os.environ["OPENVINO_TELEMETRY_OPTOUT"] = "1"
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
