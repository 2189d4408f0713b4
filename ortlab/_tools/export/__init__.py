"""Writes a model or a training step as one ONNX file, from the same regions, gradients and recompute as training."""
