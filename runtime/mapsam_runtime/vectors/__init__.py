"""Vectorise a saved mask into lines or polygons, one strip of rows at a time."""
