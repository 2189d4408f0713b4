"""Runs a draft of the file beside plain PyTorch, in a session with default options, as its user will."""

import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ortlab._base import ort_internals as runtime
from ortlab._engine.agreement import Judge, distance, size_of, sketch
from ortlab._engine.providers.file import FILE
from ortlab._ir.graph import Graph
from ortlab._ir.precision import HALF
from ortlab._tools.float64 import in_float64

from .assembly import Assembly
from .example import Example, PyTorchFails, pytorchs_errors, tensors_of
from .files import GRAD_NORM, GRADIENT, LOSS, NEXT, SEED_KEY
from .optimizers import COUNT, MAX_NORM, MOMENTS, RATES, Updates, moment_key

_ROUNDING = 8 * torch.finfo(torch.float32).eps
_SEED = 7
Results = dict[str, Tensor]


class Check:
    """A session of one draft, and what PyTorch needs to do the same. It lives while that draft is made."""

    def __init__(self, assembly: Assembly, draft: Path, graph: Graph) -> None:
        self._session = FILE.open_file(draft)
        self._job = assembly.job
        self._trained = assembly.trained
        self._updates = assembly.updates
        self._outputs = [each.name for each in self._session.get_outputs()]
        self._judge = Judge.of_file(graph, has_half=any(meta.dtype in HALF for meta in assembly.call.metas))

    def disagreement(
        self, example: Example, *, only_forward: bool = False, clips: bool = False, needs_finite_loss: bool = True
    ) -> str:
        """What the draft gets wrong on this example, or "". To compare only forward is several times cheaper."""
        wanted = [] if only_forward else list(self._trained)
        results, gradients = self._in_pytorch(example, wanted, nullcontext())
        if self._job.is_step and needs_finite_loss and not results[LOSS].isfinite():
            raise PyTorchFails(f"the loss is {float(results[LOSS])}")
        state = self._reset_model() | {SEED_KEY: torch.tensor([_SEED])}
        if self._updates:
            state |= _revealing_state(self._updates, gradients, clips) if gradients else self._updates.state()
        expected = self._completed(results, gradients, state)
        del gradients  # before ORT needs the memory

        @functools.cache
        def exact() -> Results:
            return self._completed(*self._in_pytorch(example, wanted, in_float64(self._job.model)), state)

        given = state | example.tensors
        names = [name for name in self._outputs if name in expected]
        feeds = {each.name: given[each.name].detach().contiguous().numpy() for each in self._session.get_inputs()}
        try:
            arrays = self._session.run(names, feeds, runtime.quiet_run_options())
        except Exception as error:  # ORT's errors share no base
            return f"ONNX Runtime fails ({str(error).strip()[:300]})"
        actual = {name: _sketch_of(torch.as_tensor(arrays.pop(0))) for name in names}
        before = {NEXT + key: _sketch_of(each) for key, each in state.items() if NEXT + key in actual}
        return self._first_difference(actual, expected, before, exact)

    def _reset_model(self) -> Results:
        """Weights of zeros, as in a new LoRA adapter, get small values. Behind zeros, any gradient would pass."""
        self._job.rewind()
        tensors = tensors_of(self._job.model)
        generator = torch.Generator().manual_seed(_SEED)
        for key in self._trained:
            if not tensors[key].any():
                tensors[key].data.normal_(0, 0.01, generator=generator)
        return tensors

    def _in_pytorch(self, example: Example, wanted: list[str], precision: Any) -> tuple[Results, Results]:
        """The results with the buffers' next values, and the gradients of the wanted keys."""
        weights = self._reset_model()
        found: Sequence[Tensor] = ()
        with precision:
            results = self._job.call(example, _SEED)
            if self._job.is_step:
                after = tensors_of(self._job.model) | {SEED_KEY: torch.tensor([_SEED + 1])}
                results |= {NEXT + key: each for key, each in after.items() if key not in self._trained}
                results[LOSS] = results[LOSS].reshape(())
            if wanted:
                sources = [weights[key] for key in wanted]
                with pytorchs_errors():
                    found = torch.autograd.grad(results[LOSS], sources)
                distinct = dict(zip(sources, found, strict=True))  # a tied weight counts once
                results[GRAD_NORM] = torch.nn.utils.get_total_norm(distinct.values())
            results = {name: _sketch_of(each) for name, each in results.items() if name in self._outputs}
        return results, {key: each.float() for key, each in zip(wanted, found, strict=True)}

    def _completed(self, results: Results, gradients: Results, state: Results) -> Results:
        """With the outputs that follow from the gradients: those themselves, or the optimizer's step."""
        if not (self._updates and gradients):
            return results | {GRADIENT + key: _sketch_of(each) for key, each in gradients.items()}
        stepped = {NEXT + key: _sketch_of(each) for key, each in _stepped(self._updates, state, gradients)}
        return results | stepped | {NEXT + key: stepped[NEXT + first] for key, first in self._trained.items()}

    def _first_difference(
        self, actual: Results, expected: Results, before: Results, exact: Callable[[], Results]
    ) -> str:
        def kind_of(name: str) -> str:
            """For what follows from the gradients, "weight" or a moment's name. It is empty for what forward gives."""
            if name.startswith(NEXT + MOMENTS):
                return name.rpartition(".")[2]
            if name == GRAD_NORM and self._trained:
                return name
            return "weight" if name.startswith((NEXT, GRADIENT)) and name.partition(".")[2] in self._trained else ""

        floats = [name for name, each in actual.items() if each.is_floating_point() and each.numel()]
        scales = {name: size_of(expected[name] - before.get(name, 0)) for name in floats}
        largest: dict[str, float] = {}
        for name, scale in scales.items():
            largest[kind_of(name)] = max(scale, largest.get(kind_of(name), 0.0))
        for name, result in actual.items():
            error = distance(result, expected[name])
            allowed = 0.0
            if name in scales:  # the scale of a tensor that the step changes is that of the change
                allowed = self._judge.allowed(scales[name], largest[kind] if (kind := kind_of(name)) else None)
                allowed += _ROUNDING * size_of(expected[name])
            if error <= allowed:
                continue
            with suppress(PyTorchFails):  # a model may not run in float64
                if self._judge.is_as_close(result, expected[name], exact()[name]):
                    continue
            return f"{name} is off by {error:.2g}" if math.isfinite(error) else f"{name} differs"
        return ""


def _sketch_of(tensor: Tensor) -> Tensor:
    """Only a few projections of a large tensor are kept and compared."""
    tensor = tensor.detach()
    return sketch(tensor.float() if tensor.is_floating_point() else tensor).clone()


def _revealing_state(updates: Updates, gradients: Mapping[str, Tensor], clips: bool) -> dict[str, Tensor]:
    """The optimizer's state, changed so that a step shows the gradients and not their rounding.

    The real learning rate may be 0, and a new Adam moves a weight as far for a gradient of noise as for any other.
    """
    state = updates.state()
    own = [gradients[key] for key in updates.weights]
    norms = torch.stack([torch.linalg.vector_norm(each) for each in own])
    largest = max(float(norm) / math.sqrt(each.numel()) for norm, each in zip(norms, own, strict=True)) or 1.0
    squares = [key for key in state if key.endswith("exp_avg_sq")]
    state |= {key: state[key] + largest**2 for key in squares}
    # Each group gets a rate of its own, so that a mix-up of groups would show.
    state[RATES] = (1.0 if squares else 1 / largest) / torch.arange(1.0, len(state[RATES]) + 1)
    return state | ({MAX_NORM: torch.linalg.vector_norm(norms).reshape(1) / 2} if clips else {})


def _stepped(updates: Updates, state: Results, gradients: Results) -> Iterator[tuple[str, Tensor]]:
    """The step of PyTorch's own optimizer, on a copy of one weight at a time."""
    optimizer: Any = updates.optimizer
    norm = torch.nn.utils.get_total_norm([gradients[key] for key in updates.weights])
    for key, weight in updates.weights.items():
        copy = state[key].detach().clone()
        at = updates.groups[key]
        present = optimizer.state.get(weight, {})
        copy.grad = gradients[key].clone()
        torch.nn.utils.clip_grads_with_norm_([copy], float(state[MAX_NORM]), norm)
        twin = type(optimizer)([optimizer.param_groups[at] | {"lr": float(state[RATES][at]), "params": [copy]}])
        if not isinstance(optimizer, torch.optim.SGD) or present.get("momentum_buffer") is not None:
            twin.state[copy] = {name: state[moment_key(key, name)].clone() for name in updates.moments(key)}
            twin.state[copy]["step"] = torch.tensor(float(present.get("step", 0)))
        twin.step()
        yield key, copy
        for name in updates.moments(key):  # at a momentum of 0, SGD makes no buffer
            yield moment_key(key, name), twin.state[copy].get(name, state[moment_key(key, name)])
    yield COUNT, state[COUNT] + 1
