"""The step of SGD, Adam and AdamW as ONNX nodes, with clipping by norm before it."""

import functools
import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch.optim import SGD, Adam, AdamW, Optimizer

from ortlab._ir.builder import Term
from ortlab._ir.dims import numel
from ortlab._ir.precision import COMPUTE

from .builder import FileBuilder, NodeSource

KINDS = SGD, Adam, AdamW
RATES, MAX_NORM, COUNT = "lr", "max_grad_norm", "optimizer.step"
MOMENTS = "optimizer."  # the keys of its state begin with this
MOMENTUM, BETAS = "optimizer.momentum", "optimizer.betas"  # without the prefix, a diffusion model would clash
_Group = Mapping[str, Any]
_Update = Callable[..., list[Term]]  # from a weight, its gradient and its moments to the next weight and moments


def moment_key(weight: str, moment: str) -> str:
    return f"{MOMENTS}{weight}.{moment}"


class Updates:
    """A user's optimizer with its present state, for the weights that get a gradient, each under one key."""

    def __init__(self, optimizer: Optimizer, weights: Mapping[str, torch.Tensor]) -> None:
        groups = {id(each): at for at, group in enumerate(optimizer.param_groups) for each in group["params"]}
        self.optimizer = optimizer
        self.weights = weights
        self.groups = {key: groups[id(weight)] for key, weight in weights.items()}
        # A scheduler may lift a group's momentum from 0, so either all groups of an SGD have it or none.
        self._has_momentum = any(each.get("momentum") or "base_momentum" in each for each in optimizer.param_groups)
        self._states = {key: optimizer.state.get(weight, {}) for key, weight in weights.items()}
        # The steps that each weight has taken. SGD keeps no count, and only tells its first step from the later ones.
        counts = [int(each.get("step", each.get("momentum_buffer") is not None)) for each in self._states.values()]
        self._count = max(counts)
        self._lags = {key: self._count - count for key, count in zip(weights, counts, strict=True)}

    def moments(self, key: str) -> list[str]:
        """What the optimizer keeps for a weight, by PyTorch's names."""
        group = self.optimizer.param_groups[self.groups[key]]
        if isinstance(self.optimizer, SGD):
            return ["momentum_buffer"] if self._has_momentum else []
        return ["exp_avg", "exp_avg_sq", "max_exp_avg_sq"] if group["amsgrad"] else ["exp_avg", "exp_avg_sq"]

    def state(self) -> dict[str, torch.Tensor]:
        """Its part of the file of tensors."""
        tensors = {}
        for key, weight in self.weights.items():
            for moment in self.moments(key):
                if (present := self._states[key].get(moment)) is None:  # NumPy's zeros take no memory until written
                    present = torch.from_numpy(np.zeros(weight.shape, np.float32))
                tensors[moment_key(key, moment)] = present.to(COMPUTE)
        tensors |= {key: torch.tensor(values, dtype=COMPUTE) for key, values in self.settings().items()}
        return tensors | {COUNT: torch.tensor([self._count]), MAX_NORM: torch.tensor([math.inf], dtype=COMPUTE)}

    def settings(self) -> dict[str, list[Any]]:
        """All that PyTorch's schedulers drive. Each is an input of the file, with one entry for each group."""
        groups = self.optimizer.param_groups
        settings: dict[str, list[Any]] = {RATES: [float(each["lr"]) for each in groups]}
        if not isinstance(self.optimizer, SGD):
            settings[BETAS] = [list(map(float, each["betas"])) for each in groups]
        elif self._has_momentum:
            settings[MOMENTUM] = [float(each["momentum"]) for each in groups]
        return settings

    def write(
        self, g: FileBuilder, state: Mapping[str, Term], gradients: Mapping[str, Term], norm: Term
    ) -> dict[str, Term]:
        """The next value of each key that changes. The weights are updated in the order of `gradients`."""
        # The factor of `clip_grad_norm_`. Without a limit it is 1, whatever the gradients hold.
        limit = state[MAX_NORM].reshape()
        factor = limit / (norm + 1e-6)
        clipping = g.op("Where", limit.equals(math.inf) | (factor > 1), g.lift(1, COMPUTE), factor)
        changed = {COUNT: state[COUNT] + 1}

        @functools.cache
        def formula(at: int, lag: int) -> _Update:
            """For the weights of group `at` that have taken `lag` steps fewer than the file's count.

            Its scalars are combined once, since each factor is a pass over a weight. That is why `write` gets `scale`.
            """
            group = self.optimizer.param_groups[at]
            fed = {key: state[key].narrow(0, at, 1).reshape(*state[key].shape[1:]) for key in self.settings()}
            count = (changed[COUNT] - lag).reshape().cast(COMPUTE)
            write = _sgd if isinstance(self.optimizer, SGD) else _adam
            scale = -clipping if group["maximize"] else clipping
            decay = float(group["weight_decay"])
            if not decay or group.get("decoupled_weight_decay"):
                return write(group, scale, fed, count)
            update = write(group, g.lift(1, COMPUTE), fed, count)  # decay is added to a gradient that is scaled already
            return lambda weight, gradient, *moments: update(weight, gradient * scale + weight * decay, *moments)

        for key in gradients:
            g.write_as(NodeSource("optimizer"))
            update = formula(self.groups[key], self._lags[key])
            names = [moment_key(key, each) for each in self.moments(key)]
            g.write_as(NodeSource(f"optimizer.{key}"))
            results = update(state[key], gradients[key], *(state[name] for name in names))
            changed.update(zip([key, *names], results, strict=True))
        return changed


def total_norm(gradients: list[Term]) -> Term:
    """What `clip_grad_norm_` returns."""
    g = gradients[0].g

    def squares(x: Term) -> Term:  # by rows first, since ORT adds in sequence
        rows = x.reshape(numel(x.shape[:1]), numel(x.shape[1:]))
        return g.op("ReduceSumSquare", rows, g.sizes([1]), keepdims=0, shape=rows.shape[:1])

    return g.op("Pow", g.concat(list(map(squares, gradients)), 0).sum([0]).reshape(), g.lift(0.5, COMPUTE))


def _sgd(group: _Group, scale: Term, fed: Mapping[str, Term], count: Term) -> _Update:
    scaled_rate = fed[RATES] * scale
    if not (momentum := fed.get(MOMENTUM)):
        return lambda weight, gradient: [weight - gradient * scaled_rate]
    # At a momentum of 0, PyTorch follows the gradient alone and leaves the buffer as it is.
    off = momentum.equals(0).cast(COMPUTE)
    damping = 1 - (count > 1).cast(COMPUTE) * float(group["dampening"])  # the first step has none
    kept = momentum + off
    share = scale * damping * (1 - off)
    velocity_rate = fed[RATES] * (momentum if group["nesterov"] else 1 - off)
    gradient_rate = scaled_rate if group["nesterov"] else scaled_rate * off

    def update(weight: Term, gradient: Term, velocity: Term) -> list[Term]:
        velocity = velocity * kept + gradient * share
        return [weight - (velocity * velocity_rate + gradient * gradient_rate), velocity]

    return update


def _adam(group: _Group, scale: Term, fed: Mapping[str, Term], count: Term) -> _Update:
    """AdamW too, which is Adam with `decoupled_weight_decay`."""
    g = count.g
    rate = fed[RATES]
    # In float32, 1 - 0.9999 keeps only four digits. So what storing the betas has lost is given back.
    lost = g.constant([float(each) - float(np.float32(float(each))) for each in group["betas"]], COMPUTE)
    betas = _pair(fed[BETAS])
    shares = _pair(1 - fed[BETAS] - lost)
    first_share, second_share = scale * shares[0], scale * scale * shares[1]
    # The two bias corrections go into the step size and into eps.
    first, second = _pair(_one_minus_exp((fed[BETAS].apply("Log") + lost) * count))
    root = second.apply("Sqrt")
    eps = root * float(group["eps"])
    step_size = rate * root / first
    decay = float(group["weight_decay"])
    kept = 1 - rate * decay if decay and group.get("decoupled_weight_decay") else None

    def update(weight: Term, gradient: Term, mean: Term, square: Term, *highest: Term) -> list[Term]:
        mean = mean * betas[0] + gradient * first_share
        squares = [square * betas[1] + gradient * second_share * gradient]
        squares += [g.op("Max", each, squares[0]) for each in highest]  # with amsgrad
        change = mean / (squares[-1].apply("Sqrt") + eps) * step_size
        return [(weight if kept is None else weight * kept) - change, mean, *squares]

    return update


def _pair(x: Term) -> list[Term]:
    return [x.narrow(0, at, 1).reshape() for at in range(2)]


def _one_minus_exp(x: Term) -> Term:
    """For x below 0. Near 0 the subtraction would cancel the digits, so there it is a series."""
    series = x.g.lift(1, COMPUTE)
    for order in range(6, 1, -1):
        series = series * (x / order) + 1
    return x.g.op("Where", x > -0.25, -x * series, 1 - x.apply("Exp"))
