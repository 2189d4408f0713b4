"""Runs a draft of the file beside plain PyTorch, in a session with default options, as its user will."""

import functools
import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ortlab._base import ort_internals as runtime
from ortlab._engine.agreement import Judge, distance, size_of, sketch
from ortlab._engine.providers.file import FILE
from ortlab._ir.graph import Graph
from ortlab._tools.float64 import in_float64

from .assembly import Assembly
from .example import Example, Job, PyTorchFails, pytorchs_errors
from .files import GRAD_NORM, GRADIENT, LOSS, NEXT, SEED_KEY
from .optimizers import COUNT, MAX_NORM, MOMENTS, RATES, Updates, moment_key
from .tracing import tensors_of

_ROUNDING = 8 * torch.finfo(torch.float32).eps
_SEED = 7
Results = dict[str, Tensor]


class Check:
    """A session of one draft, and what PyTorch needs to do the same. It lives while that draft is made."""

    def __init__(self, job: Job, draft: Path, graph: Graph, assembly: Assembly, updates: Updates | None) -> None:
        self._session = FILE.open_file(draft)
        self._job = job
        self._model = job.model
        self._trained = assembly.trained
        self._updates = updates
        self._outputs = [each.name for each in self._session.get_outputs()]
        self._judge = Judge.of_file(graph, assembly.has_half)

    def disagreement(self, example: Example, clips: bool = False) -> str:
        """What the draft gets wrong on this example, or ""."""
        results, gradients = self._in_pytorch(example)
        if example.loss and not results[LOSS].isfinite():
            raise PyTorchFails(f"the loss is {float(results[LOSS])}")
        state = self._state() | (_revealing_state(self._updates, gradients, clips) if self._updates else {})

        @functools.cache
        def exact() -> dict[str, Tensor]:
            return self._completed(*self._in_pytorch(example, in_float64(self._model)), state)

        return self._fault(example, state, self._completed(results, gradients, state), exact)

    def forward_disagreement(self, example: Example, needs_finite_loss: bool) -> str:
        """The whole draft runs, but only what forward gives is compared, which is several times cheaper."""
        results, _ = self._in_pytorch(example, differentiates=False)
        if example.loss and needs_finite_loss and not results[LOSS].isfinite():
            raise PyTorchFails("the loss is not finite")
        state = self._state() | (self._updates.state() if self._updates else {})
        exact = functools.cache(lambda: self._in_pytorch(example, in_float64(self._model), differentiates=False)[0])
        return self._fault(example, state, results, exact)

    def _state(self) -> dict[str, Tensor]:
        self._reset_model()
        return tensors_of(self._model) | {SEED_KEY: torch.tensor([_SEED])}

    def _fault(self, example: Example, state: Results, expected: Results, exact: Callable[[], Results]) -> str:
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

    def _reset_model(self) -> None:
        """Weights of zeros, as in a new LoRA adapter, get small values. Behind zeros, any gradient would pass."""
        self._job.rewind()
        weights = tensors_of(self._model)
        generator = torch.Generator().manual_seed(_SEED)
        for key in self._trained:
            if not weights[key].any():
                weights[key].data.normal_(0, 0.01, generator=generator)

    def _in_pytorch(
        self, example: Example, precision: Any = None, differentiates: bool = True
    ) -> tuple[Results, Results]:
        """The results with the buffers' next values, and the gradients."""
        self._reset_model()
        with precision or nullcontext():
            weights = tensors_of(self._model)
            results = self._job.call(example, _SEED)
            if example.loss is None:
                return {name: _sketch_of(each) for name, each in results.items()}, {}
            wanted = self._trained if differentiates else []
            loss = results[LOSS]
            sources = [weights[key] for key in wanted]
            with pytorchs_errors():
                found = torch.autograd.grad(loss, sources) if wanted else ()
            after = {NEXT + key: each for key, each in tensors_of(self._model).items() if key not in self._trained}
            results |= {LOSS: loss.reshape(()), NEXT + SEED_KEY: torch.tensor([_SEED + 1])} | after
            if found:  # a tied weight counts once
                results[GRAD_NORM] = torch.nn.utils.get_total_norm(dict(zip(sources, found, strict=True)).values())
            results = {name: _sketch_of(each) for name, each in results.items() if name in self._outputs}
        return results, {key: each.float() for key, each in zip(wanted, found, strict=True)}

    def _completed(self, results: Results, gradients: Results, state: Results) -> Results:
        """With the outputs that follow from the gradients: those themselves, or the optimizer's step."""
        if not self._updates:
            return results | {GRADIENT + key: _sketch_of(each) for key, each in gradients.items()}
        stepped = {key: _sketch_of(each) for key, each in _stepped(self._updates, state, gradients)}
        by_weight = {id(weight): stepped[key] for key, weight in self._updates.weights.items()}
        stepped |= {key: by_weight[id(state[key])] for key in self._trained}  # tied weights
        return results | {NEXT + key: each for key, each in stepped.items()}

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
