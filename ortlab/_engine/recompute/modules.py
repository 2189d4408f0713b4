"""A model's tree of modules: its blocks, the modules that a pattern means, and the names of its layers."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase

import torch

from ortlab._engine.fitness import main_kind
from ortlab._step.blocks import blocks_of, paths_to, stack_of
from ortlab._step.plans import Checkpoints

from .spec import LAYERS, OFF, PlanList, RecomputeSpec

_NN_CLASSES = {name.lower(): name for name in dir(torch.nn) if name[0].isupper()}
_KNOWN_AS = {"addmm": "Linear", "mm": "MatMul", "bmm": "MatMul", "matmul": "MatMul", "baddbmm": "MatMul"}
_KNOWN_AS |= {"convolution": "Conv", "bernoulli": "Dropout", "safe_softmax": "Softmax", "to_copy": "Cast", "to": "Cast"}
_KNOWN_AS |= {"empty_like": "Dropout", "autocast": "Cast"}


@dataclass(frozen=True, slots=True)
class ModuleTree:
    """What checkpointing needs to know of a model. It keeps neither the model nor its weights alive."""

    classes: Mapping[str, str]  # of the modules that can be called
    device: torch.device  # of most of its weights
    dtype: torch.dtype
    has_cache: bool  # of keys and values, which transformers fills even in training

    @classmethod
    def of(cls, model: torch.nn.Module) -> "ModuleTree":
        has_cache = getattr(getattr(model, "config", None), "use_cache", False) is True
        return cls(callable_modules(model), *main_kind(model), has_cache)

    def checkpoints_for(self, spec: RecomputeSpec) -> Checkpoints | None:
        """For a spec that the modules' names decide. None for one that must be solved on a step."""
        if spec == LAYERS:
            return around_each_block(self.classes)
        if isinstance(spec, PlanList) and not spec.plans:
            return dict.fromkeys(outermost_matches(spec.patterns, self.classes), False)
        return {} if spec == OFF else None


def module_classes(model: torch.nn.Module) -> dict[str, str]:
    """The class name at each path that a pattern may match."""
    return {path: type(each).__name__ for path, each in model.named_modules(remove_duplicate=False)}


def callable_modules(model: torch.nn.Module) -> dict[str, str]:
    """Path -> class name. A container that is never called, such as a ModuleList, cannot be checkpointed."""
    modules = model.named_modules()
    return {path: type(each).__name__ for path, each in modules if type(each).forward is not torch.nn.Module.forward}


def repeated_blocks(classes: Mapping[str, str]) -> list[str]:
    """In a model without numbered blocks, siblings of any name count."""
    parents = parents_in(classes)
    layers = [path for path in classes if path and path not in parents]
    stacks = [tuple(pair for pair in stack_of(path, classes) if pair[0] in classes) for path in layers]
    names = set(blocks_of(stacks).values()) - {""} or set(blocks_of(stacks, numbered=False).values()) - {""}
    return [path for path in classes if path in names]


def around_each_block(classes: Mapping[str, str]) -> Checkpoints:
    """What "layers" stands for. In a model without blocks, it is one checkpoint around the whole."""
    return dict.fromkeys(repeated_blocks(classes) or [""], False)


def outermost_matches(patterns: Iterable[str], classes: Mapping[str, str]) -> list[str]:
    """A pattern that names a container means the modules in it."""
    patterns = list(patterns)
    found = dict[str, None]()
    for path in filter(None, classes):
        around = paths_to(path)
        if found.keys().isdisjoint(around) and any(fnmatchcase(name, each) for name in around for each in patterns):
            found[path] = None
    return list(found)


def modules_around(path: str) -> list[str]:
    """Outermost first, starting with the model itself."""
    return ["", *paths_to(path)[:-1]] if path else []


def parents_in(paths: Iterable[str]) -> set[str]:
    """The modules around any of these."""
    return {name for path in paths for name in modules_around(path)}


def holders_of_blocks(classes: Mapping[str, str]) -> set[str]:
    """A checkpoint around one of these would rebuild many blocks at once, and so lower no peak."""
    return parents_in(repeated_blocks(classes))


def layer_name(operator: str) -> str:
    """An operator as PyTorch's users know it: `GroupNorm` for `native_group_norm`, `SiLU` for `silu_`."""
    name = operator.strip("_").removeprefix("native_").removeprefix("cudnn_")
    if "attention" in name:
        return "Attention"
    return _KNOWN_AS.get(name) or _NN_CLASSES.get(name.replace("_", "")) or name.title().replace("_", "")
