"""Turn a diffusers checkpoint into a bundle, and a bundle's graphs into TensorRT engines."""
