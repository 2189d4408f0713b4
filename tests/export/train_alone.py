"""Trains step.onnx on batches.npz in the current folder, and prints each loss. It runs where there is no PyTorch."""

import importlib.util

import numpy as np
import onnxruntime
from safetensors.numpy import load_file, save_file

assert not any(map(importlib.util.find_spec, ["torch", "onnx", "ortlab"]))
session, state = onnxruntime.InferenceSession("step.onnx"), load_file("step.safetensors")
names = [output.name for output in session.get_outputs()]
batches = {}
for name, array in np.load("batches.npz").items():
    step, _, key = name.partition(" ")
    batches.setdefault(step, {})[key] = array
for batch in batches.values():
    results = dict(zip(names, session.run(None, state | batch), strict=True))
    state = {key: results.get(f"next.{key}", old) for key, old in state.items()}
    print(results["loss"])
save_file(state, "trained.safetensors")
