"""From a fragment of ATen operators to an ONNX graph, through an allowlist of rules."""
