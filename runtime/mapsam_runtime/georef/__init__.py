"""Georeferencing: transforms, control points, sidecar files and geodesic measurements."""
