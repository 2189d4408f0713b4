"""Runs one operator call through the engine and beside PyTorch. Dynamo, which is slow, is left out."""

import math
import types
import warnings
from dataclasses import dataclass, replace

import torch
from torch._dispatch.python import enable_python_dispatcher
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from ortlab._engine.call_log import CallContext
from ortlab._engine.engine import Engine
from ortlab._engine.partition.regions import Site
from ortlab._ir.fragment import leaves, substitute
from tests.support import count_ort_runs


@dataclass(frozen=True)
class Sample:
    function: object
    args: tuple
    kwargs: dict
    finite_weights: bool = False  # then only the first tensor is given NaN and infinity
    spared: frozenset = frozenset()  # names of the variations of its values that are left out

    @property
    def tensors(self):
        return list({id(each): each for each in leaves([self.args, self.kwargs], torch.Tensor)}.values())

    def holding(self, values):
        """The same call with other values in the place of its tensors."""
        by_id = dict(zip(map(id, self.tensors), values, strict=True))
        args, kwargs = substitute((self.args, self.kwargs), torch.Tensor, lambda tensor: by_id[id(tensor)])
        return replace(self, args=args, kwargs=kwargs)

    def map(self, change):
        return self.holding([change(each.detach()).requires_grad_(each.requires_grad) for each in self.tensors])

    def call(self, *tensors):
        sample = self.holding(tensors)
        return self.function(*sample.args, **sample.kwargs)

    def __str__(self):
        return str(substitute((self.args, self.kwargs), torch.Tensor, lambda each: f"{each.dtype}{list(each.shape)}"))


class GraphBreak(Exception):
    """Fake tensors cannot run the call, so it would never reach the engine."""


class Compiled:
    """A graph of one node, as Dynamo would hand it over."""

    def __init__(self, sample, gradients=None, symbolic=False):
        self.mode = FakeTensorMode(shape_env=ShapeEnv() if symbolic else None, static_shapes=not symbolic)
        self.fakes = [self.mode.from_tensor(each) for each in sample.tensors]
        graph = torch.fx.Graph()
        nodes = [graph.placeholder(f"x{at}") for at in range(len(self.fakes))]
        call = sample.holding(nodes)
        nodes.append(graph.call_method("__call__", (sample.function, *call.args), call.kwargs))
        try:
            with self.mode, enable_python_dispatcher(), warnings.catch_warnings(action="ignore"):
                examples = [*self.fakes, sample.call(*self.fakes)]
        except Exception as error:
            raise GraphBreak from error
        for node, example in zip(nodes, examples, strict=True):
            node.meta["example_value"] = example
        graph.output((nodes[-1],))
        self.engine = Engine(torch.nn.Identity(), gradients=gradients)
        self.program = self.engine.compile(types.SimpleNamespace(graph=graph), sample.tensors)
        sites = [step for step in self.program.steps if isinstance(step, Site)]
        self.targets = {call.target for site in sites for call in site.fragment.calls}

    def accepts(self, sample):
        if self.mode.shape_env is None:
            return [each.shape for each in self.fakes] == [each.shape for each in sample.tensors]
        return self.mode.shape_env.evaluate_guards_for_args(self.fakes, sample.tensors, ignore_static=False)

    def __call__(self, *tensors):
        scope = types.SimpleNamespace(path=str)
        return self.program(self.engine.begin_call(CallContext()), scope, *tensors)[0]


def outcome(run, sample):
    """The results, the inputs afterwards, and the gradients for a random upstream gradient."""
    tensors = sample.map(lambda each: torch.empty_strided(each.shape, each.stride(), dtype=each.dtype)).tensors
    for copy, original in zip(tensors, sample.tensors, strict=True):
        once = tuple(slice(1 if stride == 0 else None) for stride in original.stride())
        copy.detach()[once].copy_(original.detach()[once])
    torch.manual_seed(0)
    with warnings.catch_warnings(action="ignore", category=UserWarning):
        results = leaves(run(*tensors), torch.Tensor)
    found = {f"result {at}": each for at, each in enumerate(results)}
    found |= {f"input {at}": each for at, each in enumerate(tensors)}
    results, wanted = ([each for each in group if each.requires_grad] for group in (results, tensors))
    if results and wanted:
        seeds = [torch.rand(each.shape).to(each.dtype) - 0.25 for each in results]
        gradients = torch.autograd.grad(results, wanted, seeds, allow_unused=True)
        found |= {f"gradient {at}": each for at, each in enumerate(gradients)}
    return found


def in_pytorch(sample):
    """None if PyTorch itself refuses the sample."""
    try:
        return outcome(sample.call, sample)
    except (RuntimeError, ValueError, IndexError, TypeError, AssertionError):
        return None


def _wrong_entries(name, actual, expected, slack):
    """NaN and infinity may stand for each other. A gradient that PyTorch cannot compute is not compared."""
    finite = expected.isfinite()
    scale = expected.where(finite, 0).abs().max().clamp(max=1e4) if expected.numel() else 0
    wrong = finite & ~((actual - expected).abs() <= 1e-4 * expected.abs() + 1e-6 * (1 + scale) + slack)
    return wrong if name.startswith("gradient") else wrong | (~finite & (actual.isfinite() | (actual == -expected)))


def _rounding(sample, name, expected):
    """How far PyTorch's own float32 answer is from its float64 one."""
    exact = in_pytorch(sample.map(lambda each: each.double() if each.dtype == torch.float32 else each))
    return (exact[name] - expected).nan_to_num(0, 0, 0).abs().max().item() if exact else 0


def check(compiled, sample):
    """Asserts that the engine gives what PyTorch does, and returns whether ORT ran all of it."""
    wanted = in_pytorch(sample)
    if wanted is None:
        return False
    with count_ort_runs() as runs:
        found = outcome(compiled, sample)
    assert found.keys() == wanted.keys(), sample
    is_lost = any(not (each.real < math.inf).all() for name, each in wanted.items() if name.startswith("result"))
    for name, expected in wanted.items():
        if is_lost and name.startswith("gradient"):  # a NaN spreads along other paths than in PyTorch
            continue
        actual, where = found[name], f"{name} of {sample}"
        assert (actual is None) == (expected is None), where
        if expected is None:
            continue
        assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype), where
        assert actual.requires_grad == expected.requires_grad, where
        if not expected.is_floating_point():
            torch.testing.assert_close(actual, expected, equal_nan=True, msg=where)
        elif _wrong_entries(name, actual, expected, 0).any():
            wrong = _wrong_entries(name, actual, expected, 10 * _rounding(sample, name, expected))
            assert not wrong.any(), f"{where}: {actual[wrong][:3].tolist()}, not {expected[wrong][:3].tolist()}"
    return bool(runs) and not compiled.program.left_out
