"""Inference backends. To add one, subclass `Backend` and list it in `selection.CANDIDATES`."""
