"""The graph types that every stage of the engine shares: fragments of ATen calls, and ONNX graphs."""
