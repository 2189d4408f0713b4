"""`ortlab.export`: a whole model, or a whole training step, as one ONNX file."""
