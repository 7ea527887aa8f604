"""Inference on tiles, single sheets, directories, watched directories and clusters."""
