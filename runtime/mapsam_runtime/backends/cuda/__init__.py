"""NVIDIA GPU support: the driver, the attention kernel and TensorRT engines."""
