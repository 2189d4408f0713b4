"""Follows all that a block of code does: wrapped calls, plain models, the loss, backward passes and optimizers."""

import contextlib
import functools
import itertools
import sys
import threading
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import replace
from types import FrameType
from typing import Any

import torch
from torch import nn
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from ortlab._base.attributes import replaced
from ortlab._base.nested import Inputs
from ortlab._base.torch_internals import modules
from ortlab._engine.call_log import CallLog, Samples, Update
from ortlab._engine.describe.facts import ModelFacts, StepPart
from ortlab._engine.op_log import Detail, values_of_all
from ortlab._engine.options import Options
from ortlab._step.blocks import common_module
from ortlab._step.step import StepNode

from .recorder import Recorder
from .sources import user_line
from .state import is_wrapped

MAX_OPERATORS = 20_000
_PLAIN_PARTS = 40  # plain code is cut into this many parts at the bound, so that the earliest can be dropped
_OUTSIDE_MODELS = "the call is outside every model"


class ModelNames:
    """Gives each module that a recorded block calls a path, such as `critic.layers.0`. A recorder has one.

    Modules are known by the id of their __dict__, which a wrapper shares with its model.
    """

    def __init__(self, variables: list[Mapping[str, Any]]) -> None:
        self._variables = variables
        self._paths: dict[int, tuple[nn.Module, str]] = {}  # the module is held so that its id stays its own
        self.roots: dict[str, nn.Module] = {}  # by name

    def path_of(self, module: nn.Module, caller: str = "") -> str:
        """A bare layer that a forward makes on the spot, as in `nn.ReLU()(x)`, counts as a part of its caller."""
        if id(vars(module)) not in self._paths:
            root, name = self._root_of(module)
            if caller and not (self.variable_of(root) or [*root.children(), *root.parameters()]):
                self._paths[id(vars(module))] = module, caller
            else:
                self._adopt(root, name)
        return self._paths[id(vars(module))][1]

    def variable_of(self, value: object) -> str:
        names = (name for each in self._variables for name, own in list(each.items()) if own is value)
        return next((name for name in names if not name.startswith("_")), "")

    def holders_of(self, weights: list[torch.Tensor]) -> str:
        """In each model that has been called, the innermost module that holds all of its share of them."""
        wanted = set(map(id, weights))
        shares = (
            [path.rpartition(".")[0] for path, each in root.named_parameters(name) if id(each) in wanted]
            for name, root in self.roots.items()
        )
        return " and ".join(common_module(paths) for paths in shares if paths)

    def _root_of(self, module: nn.Module) -> tuple[nn.Module, str]:
        """The largest model in a variable that holds the module, by its wrapper's name if it has both.

        Failing that, the module itself under the name of its class.
        """
        root, root_name, best_rank = module, type(module).__name__, (0, False)
        for variables in self._variables:
            for name, value in list(variables.items()):
                if issubclass(type(value), nn.Module) and not name.startswith("_"):
                    members = {id(vars(each)) for each in nn.Module.modules(value)}
                    rank = len(members), is_wrapped(value)
                    if id(vars(module)) in members and rank > best_rank:
                        root, root_name, best_rank = value, type(value).__name__ if name == "self" else name, rank
        return root, root_name

    def _adopt(self, root: nn.Module, name: str) -> None:
        if id(vars(root)) in self._paths:  # it has got a new layer
            name = self._paths[id(vars(root))][1]
        elif name in self.roots:
            name = next(each for count in itertools.count(2) if (each := f"{name}_{count}") not in self.roots)
        self.roots.setdefault(name, root)
        for path, module in nn.Module.named_modules(root, prefix=name):
            self._paths.setdefault(id(vars(module)), (module, path))


class StepRecorder(Recorder):
    """Collects the parts of a recorded step: each wrapped call, and the plain code between two.

    `record` and `compare` make one for a block. A wrapped call finds it on the stack of dispatch modes.
    """

    def __init__(
        self,
        detail: Detail,
        variables: list[Mapping[str, Any]],
        may_drop: Callable[[list[StepPart]], bool] | None = None,
    ) -> None:
        """Models are named after the `variables` that hold them.

        With `may_drop`, a long block is bounded: its earliest parts go, or if they may not, recording ends.
        """
        super().__init__()
        self.parts: list[StepPart] = []
        self.samples = Samples()
        self.has_dropped_earlier = False
        self.has_dropped_later = False
        self._detail = detail
        self._names = ModelNames(variables)
        self._may_drop = may_drop
        self._plain: StepPart | None = None  # takes the operators that run outside the wrapped calls
        self._counted_parts = 0
        self._operators = 0  # in those
        self._thread = threading.get_ident()
        self._update: FrameType | None = None  # of the outermost `step` of an optimizer; see `_is_updating`
        self._updates = Counter[int]()  # by the id of the optimizer
        self._hooks = contextlib.ExitStack()

    def open(self) -> None:
        self._hooks.enter_context(register_optimizer_step_pre_hook(self._before_update))
        self._hooks.enter_context(register_optimizer_step_post_hook(self._after_update))
        super().open()

    def close(self) -> None:
        self._hooks.close()
        super().close()
        self._update = None

    def admit(self, call_log: CallLog, model: nn.Module, options: Options) -> None:
        """Takes a call of a wrapper that is about to run."""
        self.finish_latest()
        is_followed = call_log.samples is not None  # a method comes here for each module that it calls
        if not is_followed and self._make_room():
            self._follow(call_log)
            if not call_log.is_rerun:
                call_log.source = user_line(sys._getframe())
                self._plain = None
                self.parts.append(StepPart(call_log, ModelFacts.of(model, options, self._names.path_of(model))))

    def current_log(self) -> CallLog | None:
        if self.has_dropped_later or self._is_updating():
            return None
        if self._plain is None or len(self._plain.call_log.events) >= MAX_OPERATORS // _PLAIN_PARTS:
            if not self._make_room():
                return None
            self._plain = StepPart(CallLog(), ModelFacts())
            self._follow(self._plain.call_log)
            self.parts.append(self._plain)
        return self._plain.call_log

    def module_at(self, frame: FrameType) -> str:
        return self.path_of(modules.running_modules(frame))

    def path_of(self, running: list[nn.Module]) -> str:
        """Of the innermost of these modules, which is the first."""
        if not running:
            return ""
        path = ""
        for module in reversed(running):  # the outermost gives its name to those within
            path = self._names.path_of(module, path)
        if self._plain and path not in self._plain.model.modules:
            name = path.partition(".")[0]
            self._plain.model.add(self._names.roots[name], name)
        return path

    def reason_at(self, name: str, frame: FrameType) -> str:
        running = modules.running_modules(frame)
        return f"{self._names.path_of(running[-1])} is not wrapped" if running else _OUTSIDE_MODELS

    def on_update(self) -> None:
        """Called as an optimizer's step begins, and as it ends."""

    def _follow(self, call_log: CallLog) -> None:
        call_log.detail = self._detail
        call_log.samples = self.samples

    def _make_room(self) -> bool:
        """Whether another part may be added. A long loop keeps its latest steps, until one holds the first NaN."""
        if self.has_dropped_later or self._may_drop is None or self.is_in_backward:
            return not self.has_dropped_later
        self._operators += sum(map(_operators_in, self.parts[self._counted_parts :]))
        self._counted_parts = len(self.parts)
        if self._operators <= MAX_OPERATORS or len(self.parts) < 2:
            return True
        half = len(self.parts) // 2
        cut = next((at for at in range(half, len(self.parts)) if _ends_step(self.parts[at - 1])), half)
        if not self._may_drop(self.parts[:cut]):
            self.has_dropped_later = True
            return False
        self._operators -= sum(map(_operators_in, self.parts[:cut]))
        del self.parts[:cut]
        self._counted_parts = len(self.parts)
        self.has_dropped_earlier = True
        return True

    def _is_updating(self) -> bool:
        """Whether an optimizer's `step` is running. The stack tells, since no hook follows a step that raises."""
        return self._update is not None and self._update in modules.outwards(sys._getframe())

    def _before_update(self, optimizer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if threading.get_ident() != self._thread:
            return None
        self.finish_latest()
        if not self._is_updating():  # one optimizer's step may call another's, or that of its base class
            self._update = modules.caller_frame()
            self.on_update()
        return around_closure(self._run_closure, args, kwargs)

    def _run_closure(self, closure: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        with replaced(self, "_update", None):
            return closure(*args, **kwargs)

    def _after_update(self, optimizer: torch.optim.Optimizer, *_: Any) -> None:
        if modules.caller_frame() is not self._update:
            return
        self.on_update()
        self._update = None
        step = self._updates[id(optimizer)]
        self._updates[id(optimizer)] += 1
        if call_log := self.current_log():
            held = [each for group in optimizer.param_groups for each in group["params"]]
            weights = [each for each in held if each.grad is not None]
            attributes = {
                "weights": str(len(weights)),
                "optimizer": self._names.variable_of(optimizer),
                "modules": self._names.holders_of(weights or held),
            }
            values = values_of_all(weights) if Detail.VALUES in self._detail else None
            node = StepNode("", type(optimizer).__name__, "backward", "torch", "", "optimizers run in PyTorch")
            node = replace(node, source=user_line(modules.caller_frame()), attributes=attributes, is_update=True)
            call_log.add(Update(replace(node, values=values, step=step)), ())
            self._plain = None


def around_closure(run: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Inputs:
    """The arguments of an optimizer's step, of which the first is the optimizer. `run` is to call its closure."""

    def watched(argument: Any) -> Any:
        return functools.partial(run, argument) if callable(argument) else argument

    return (args[0], *map(watched, args[1:])), {name: watched(value) for name, value in kwargs.items()}


def _ends_step(part: StepPart) -> bool:
    return any(isinstance(event, Update) for event in part.call_log.events[-1:])


def _operators_in(part: StepPart) -> int:
    return sum(event.operators for event in part.call_log.events)
