"""Inference from a checkpoint in PyTorch, without an export."""
