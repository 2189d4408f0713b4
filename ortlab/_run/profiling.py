"""Times each ONNX node with ORT's profiler, on made-up inputs of the real shapes."""

import json
import tempfile
from pathlib import Path

import torch

from .._recompute.stash import Rebuilt
from .variant import Runner, Variant

_RUNS = 4
_SUFFIX = "_kernel_time"


def time_nodes(variant: Variant, rebuilt: Rebuilt, sizes: tuple[int, ...]) -> dict[tuple[str, str], float]:
    """The least time of each node, by pass and name."""
    sized, generator = variant.sized(sizes), torch.Generator().manual_seed(0)

    def made_up(shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        if dtype.is_floating_point:
            return torch.rand(shape, generator=generator, dtype=dtype, device="cpu") * 0.2 - 0.1
        return torch.full(shape, dtype in (torch.bool, torch.uint8), dtype=dtype, device="cpu")  # 0 is a safe index

    inputs = [
        made_up(shape, meta.dtype) for shape, meta in zip(sized.input_shapes, variant.fragment.inputs, strict=True)
    ]
    seed = made_up(sized.result_shape, torch.float32)
    times: dict[tuple[str, str], float] = {}
    with tempfile.TemporaryDirectory() as folder, torch.no_grad():
        runner = Runner(variant, rebuilt, 1 if variant.is_small else torch.get_num_threads(), f"{folder}/")
        for _ in range(_RUNS):
            _, stash = runner.forward(inputs, sized, trusting=True)
            if runner.receivers:
                runner.backward(stash, seed, sized)
        for phase, session in ("forward", runner.forward_session), ("backward", runner.backward_session):
            for event in json.loads(Path(session.native.end_profiling()).read_text()) if session else ():
                if event["name"].endswith(_SUFFIX):
                    key, seconds = (phase, event["name"].removesuffix(_SUFFIX)), event["dur"] * 1e-6
                    times[key] = min(times.get(key, seconds), seconds)
    return times
