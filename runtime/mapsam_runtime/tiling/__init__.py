"""Split a sheet into tiles, run inference on them, and stitch the predictions into rows."""
