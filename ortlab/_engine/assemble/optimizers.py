"""The step of SGD, Adam and AdamW as ONNX nodes, with clipping by norm before it."""

import abc
import functools
import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch.optim import SGD, Adam, AdamW, Optimizer

from ortlab._ir.builder import Term
from ortlab._ir.dims import numel
from ortlab._ir.precision import COMPUTE

from .file_builder import Author, FileBuilder

KINDS = SGD, Adam, AdamW
RATES, MAX_NORM, COUNT = "lr", "max_grad_norm", "optimizer.step"
MOMENTS = "optimizer."  # the keys of its state begin with this
_SCALAR = torch.float64  # as Python's floats are in PyTorch's own step


def moment_key(weight: str, moment: str) -> str:
    return f"{MOMENTS}{weight}.{moment}"


class Updates:
    """A user's optimizer with its present state, for the weights that get a gradient. A draft makes one."""

    def __init__(self, optimizer: Optimizer, weights: Mapping[str, torch.Tensor]) -> None:
        groups = {id(each): at for at, group in enumerate(optimizer.param_groups) for each in group["params"]}
        first_keys = {id(weight): key for key, weight in reversed(list(weights.items()))}  # of tied weights
        weights = {key: weight for key, weight in weights.items() if first_keys[id(weight)] == key}
        self.optimizer, self.weights = optimizer, weights
        self.groups = {key: groups[id(weight)] for key, weight in weights.items()}
        self._states = {key: optimizer.state.get(weight, {}) for key, weight in weights.items()}
        # The steps that each weight has taken. SGD keeps no count, and only tells its first step from the later ones.
        self._counts = {
            key: int(state.get("step", state.get("momentum_buffer") is not None)) for key, state in self._states.items()
        }

    def moments(self, key: str) -> list[str]:
        """What the optimizer keeps for a weight, by PyTorch's names."""
        group = self.optimizer.param_groups[self.groups[key]]
        if isinstance(self.optimizer, SGD):
            return ["momentum_buffer"] if group["momentum"] else []
        return ["exp_avg", "exp_avg_sq", "max_exp_avg_sq"] if group["amsgrad"] else ["exp_avg", "exp_avg_sq"]

    def state(self) -> dict[str, torch.Tensor]:
        """Its part of the file of tensors."""
        tensors = {}
        for key, weight in self.weights.items():
            for moment in self.moments(key):
                present = self._states[key].get(moment)
                tensors[moment_key(key, moment)] = _zeros_like(weight) if present is None else present.to(COMPUTE)
        return tensors | {
            COUNT: torch.tensor([max(self._counts.values())]),
            RATES: torch.tensor([float(group["lr"]) for group in self.optimizer.param_groups], dtype=COMPUTE),
            MAX_NORM: torch.tensor([math.inf], dtype=COMPUTE),
        }

    def write(self, g: FileBuilder, state: Mapping[str, Term], gradients: Mapping[str, Term]) -> dict[str, Term]:
        """The next value of each key that changes.

        ORT works back from the last node of a file. So the gradient that is ready first is written last, and its
        layer's activations are freed before the next layer's gradient is made.
        """
        position = {node.outputs[0]: at for at, node in enumerate(g.graph.nodes)}
        keys = sorted(self.weights, key=lambda key: -position.get(gradients[key].name, 0))
        g.write_as(Author("optimizer"))
        clipping = _clipping([gradients[key] for key in keys], state[MAX_NORM])
        changed, latest = {COUNT: state[COUNT] + 1}, max(self._counts.values())

        @functools.cache
        def formula(at: int, lag: int) -> "_Formula":
            """For the weights of group `at` that have taken `lag` steps fewer than the file's count."""
            rate, count = state[RATES].narrow(0, at, 1), changed[COUNT] - lag
            kind = _Sgd if isinstance(self.optimizer, SGD) else _Adam
            return kind(self.optimizer.param_groups[at], clipping, *(x.reshape().cast(_SCALAR) for x in (rate, count)))

        for key in keys:
            g.write_as(Author("optimizer"))
            update = formula(self.groups[key], latest - self._counts[key])
            names = [moment_key(key, each) for each in self.moments(key)]
            g.write_as(Author(f"optimizer.{key}"))
            results = update(state[key], gradients[key], *(state[name] for name in names))
            changed.update(zip([key, *names], results, strict=True))
        return changed


def _zeros_like(weight: torch.Tensor) -> torch.Tensor:
    """NumPy's zeros take no memory while they are only read."""
    return torch.from_numpy(np.zeros(weight.shape, np.float32))


def _clipping(gradients: list[Term], max_norm: Term) -> Term:
    """The factor of `clip_grad_norm_`. Without a limit it is 1, whatever the gradients hold."""
    g, limit = max_norm.g, max_norm.reshape().cast(_SCALAR)

    def squares(x: Term) -> Term:  # by rows first, since ORT adds in sequence
        rows = x.reshape(numel(x.shape[:1]), numel(x.shape[1:]))
        return g.op("ReduceSumSquare", rows, g.sizes([1]), keepdims=0, shape=rows.shape[:1])

    total = g.concat(list(map(squares, gradients)), 0).cast(_SCALAR).reduce("ReduceSum", [0]).reshape()
    factor, one = limit / (total.apply("Sqrt") + 1e-6), g.lift(1, _SCALAR)
    return g.op("Where", limit.equals(math.inf) | (factor > 1), one, factor)


class _Formula(abc.ABC):
    """The update of one group's weights. Its scalars are combined once, since each factor is a pass over a weight."""

    def __init__(self, group: Mapping[str, Any], clipping: Term) -> None:
        self.group, self.decay = group, float(group["weight_decay"])
        self.adds_decay = bool(self.decay) and not group.get("decoupled_weight_decay")
        scale = -clipping if group["maximize"] else clipping
        # Decay is added to a gradient that is scaled already. Without it, the scale is folded into later factors.
        self._early_scale = scale.cast(COMPUTE)
        self.scale = scale.g.lift(1, _SCALAR) if self.adds_decay else scale

    def __call__(self, weight: Term, gradient: Term, *moments: Term) -> list[Term]:
        if self.adds_decay:
            gradient = gradient * self._early_scale + weight * self.decay
        return self.update(weight, gradient, *moments)

    @abc.abstractmethod
    def update(self, weight: Term, gradient: Term, *moments: Term) -> list[Term]:
        """The next weight and moments. The gradient has yet to be multiplied by `scale`."""


class _Sgd(_Formula):
    """With or without momentum."""

    def __init__(self, group: Mapping[str, Any], clipping: Term, rate: Term, count: Term) -> None:
        super().__init__(group, clipping)
        damping = 1 - (count > 1).cast(_SCALAR) * float(group["dampening"])  # the first step has none
        self.rate, self.scaled_rate = rate.cast(COMPUTE), (rate * self.scale).cast(COMPUTE)
        self.share = (self.scale * damping).cast(COMPUTE)

    def update(self, weight: Term, gradient: Term, *moments: Term) -> list[Term]:
        if not moments:
            return [weight - gradient * self.scaled_rate]
        momentum, gradient = float(self.group["momentum"]), gradient * self.share
        velocity = moments[0] * momentum + gradient
        # PyTorch allows no damping with Nesterov's momentum, so there `gradient` is still the true one.
        direction = gradient + velocity * momentum if self.group["nesterov"] else velocity
        return [weight - direction * self.rate, velocity]


class _Adam(_Formula):
    """AdamW too, which is Adam with `decoupled_weight_decay`."""

    def __init__(self, group: Mapping[str, Any], clipping: Term, rate: Term, count: Term) -> None:
        super().__init__(group, clipping)
        g, self.betas = rate.g, [float(beta) for beta in group["betas"]]
        # The two bias corrections go into the step size and into eps.
        first, second = (1 - g.op("Pow", g.lift(beta, _SCALAR), count) for beta in self.betas)
        root = second.apply("Sqrt")
        self.first_share = (self.scale * (1 - self.betas[0])).cast(COMPUTE)
        self.second_share = (self.scale * self.scale * (1 - self.betas[1])).cast(COMPUTE)
        self.eps, self.step_size = (root * float(group["eps"])).cast(COMPUTE), (rate * root / first).cast(COMPUTE)
        self.kept = (1 - rate * self.decay).cast(COMPUTE) if self.decay and not self.adds_decay else None

    def update(self, weight: Term, gradient: Term, *moments: Term) -> list[Term]:
        mean = moments[0] * self.betas[0] + gradient * self.first_share
        squares = [moments[1] * self.betas[1] + gradient * self.second_share * gradient]
        squares += [weight.g.op("Max", highest, squares[0]) for highest in moments[2:]]  # with amsgrad
        change = mean / (squares[-1].apply("Sqrt") + self.eps) * self.step_size
        return [(weight if self.kept is None else weight * self.kept) - change, mean, *squares]
