"""What a description needs to know of a model, in a form that keeps neither the model nor its weights alive."""

import itertools
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from torch import nn

from ortlab._engine.call_log import CallLog
from ortlab._engine.fitness import misfit_of
from ortlab._engine.options import Options
from ortlab._engine.recompute.modules import ModuleTree
from ortlab._step.blocks import paths_to
from ortlab._step.step import Misfit


@dataclass
class ModelFacts:
    """The modules and weights of a wrapped model at one moment, by name.

    Without `options`, they are those of the plain models that a recorded cell ran.
    """

    name: str = ""  # with which its paths start in a recorded step
    modules: dict[str, str] = field(default_factory=dict)  # path -> class name
    frozen: set[str] = field(default_factory=set)  # modules with weights inside, of which none is trained
    trained: set[str] = field(default_factory=set)
    parameters: dict[str, int] = field(default_factory=dict)  # how many numbers a module holds itself
    weight_names: Mapping[int, str] = field(default_factory=dict)  # by id
    misfit: Misfit | None = None
    options: Options | None = None
    tree: ModuleTree | None = None

    @property
    def stays_in_pytorch(self) -> bool:
        return self.misfit is not None and self.misfit.needs_checkpoints

    @classmethod
    def of(cls, model: nn.Module, options: Options, name: str = "") -> "ModelFacts":
        weights = {id(each): key for key, each in itertools.chain(model.named_buffers(), model.named_parameters())}
        misfit = misfit_of(model, options.provider)
        facts = cls(name, weight_names=weights, misfit=misfit, options=options, tree=ModuleTree.of(model))
        facts.add(model, "")
        return facts

    def add(self, model: nn.Module, at: str) -> None:
        for path, module in model.named_modules(prefix=at, remove_duplicate=False):
            self.modules[path] = type(module).__name__
            weights = list(module.parameters(recurse=False))
            self.parameters[path] = sum(each.numel() for each in weights if not nn.parameter.is_lazy(each))
            for weight in weights:
                paths = self.trained if weight.requires_grad else self.frozen
                paths.update(paths_to(path), [at])
        self.frozen -= self.trained

    def path(self, own_path: str) -> str:
        return ".".join(filter(None, (self.name, own_path)))


class StepPart(NamedTuple):
    """A call of a wrapped model, or a part of what a recorded cell did between such calls."""

    call_log: CallLog
    model: ModelFacts
