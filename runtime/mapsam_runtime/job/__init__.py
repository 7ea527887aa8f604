"""Processes one source: detects its stale outputs, and computes them."""
