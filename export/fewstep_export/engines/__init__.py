"""Compiling the graphs of a bundle to TensorRT engines, and packing those for deployment."""
