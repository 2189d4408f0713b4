"""Exported files as their users meet them: through onnxruntime, NumPy and safetensors alone."""

import numpy as np
import onnx
import torch
from safetensors.numpy import load_file

from ortlab._base.ort_internals import ort
from ortlab._tools.export.randomness import seeded_draws


def types_in(graph):
    yield from (each.type.tensor_type.elem_type for each in (*graph.input, *graph.output, *graph.value_info))
    yield from (each.data_type for each in graph.initializer)
    for attribute in (each for node in graph.node for each in node.attribute):
        yield attribute.i if attribute.name == "to" else attribute.t.data_type
        yield from types_in(attribute.g)


class File:
    """A session with default options. For a step, `state` is fed and updated."""

    def __init__(self, exported):
        types = set(types_in(onnx.load(exported.path, load_external_data=False).graph))
        assert not types & {onnx.TensorProto.DOUBLE, onnx.TensorProto.BFLOAT16}  # some builds for browsers lack them
        self.session = ort.InferenceSession(exported, providers=["CPUExecutionProvider"])
        beside = exported.path.with_suffix(".safetensors")
        self.state = load_file(beside) if beside in exported.files else {}
        self.inputs = {each.name: each.shape for each in self.session.get_inputs()}
        self.outputs = [each.name for each in self.session.get_outputs()]

    def __call__(self, **batch):
        quiet = ort.RunOptions()
        quiet.log_severity_level = 4
        arrays = self.session.run(None, {name: np.asarray(each) for name, each in batch.items()} | self.state, quiet)
        results = dict(zip(self.outputs, arrays, strict=True))
        self.state |= {name.removeprefix("next."): each for name, each in results.items() if name.startswith("next.")}
        return {name: torch.as_tensor(each) for name, each in results.items()}

    def same_draws(self):
        """For PyTorch's side of the file's next step."""
        return seeded_draws(int(self.state["seed"][0]))


def assert_state_close(state, model, atol=1e-5):
    for key, expected in model.state_dict().items():
        torch.testing.assert_close(
            torch.as_tensor(state[key]), expected, rtol=1e-4, atol=atol, msg=f"{key}: {{}}".format
        )
