"""The example call of an export: the names of its tensors, and which of them go to the model and which to the loss."""

import copy
import inspect
import re
import types
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from ortlab._base.nested import named_tensors

Axis = tuple[str, int]  # a tensor of the batch, and one of its axes
_Parameter = inspect.Parameter
_POSITIONAL = _Parameter.POSITIONAL_ONLY, _Parameter.POSITIONAL_OR_KEYWORD
_VARIADIC = _Parameter.VAR_POSITIONAL, _Parameter.VAR_KEYWORD


def tensors_by_name(value: Any, name: str) -> dict[str, Tensor]:
    """`batch["x"][0]` is called `batch.x.0`."""
    value = value._asdict() if hasattr(value, "_asdict") else value
    found = named_tensors(value, name)
    return {re.sub(r"""\[['"]?(.*?)['"]?\]""", r".\1", path).lstrip("."): each for path, each in found.items()}


def results_by_name(output: Any) -> dict[str, Tensor]:
    has_keys = hasattr(output, "_asdict") or not isinstance(output, Tensor | tuple | list)
    return tensors_by_name(output, "" if has_keys else "output")


@dataclass(frozen=True)
class Example:
    """A call of the model and then of the loss, with every argument by name."""

    values: Mapping[str, Any]
    positional: tuple[str, ...]  # for the model
    keywords: tuple[str, ...]
    loss: Callable[..., Any] | None = None
    loss_positional: tuple[str, ...] = ()  # after the model's output
    loss_keywords: tuple[str, ...] = ()
    loss_variables: tuple[tuple[str, str], ...] = ()  # a variable around the loss, and the value that takes its place

    @classmethod
    def of(cls, model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], loss: Any) -> "Example":
        """What `forward` does not take goes to the loss."""
        own, losses = _parameters(model.forward), _parameters(loss)[1:] if loss else []
        names = [each.name for each in own if each.kind in _POSITIONAL]
        if rest := next((each.name for each in own if each.kind is _Parameter.VAR_POSITIONAL), None):
            names += [f"{rest}.{at}" for at in range(len(args) - len(names))]
        positional = names[: len(args)]
        spare = [each.name for each in losses if each.kind in _POSITIONAL][: len(args) - len(positional)]
        if len(positional) + len(spare) < len(args):
            takers = "forward and the loss take" if loss else "forward takes"
            raise TypeError(f"there are {len(args)} positional arguments, but {takers} {len(positional) + len(spare)}")
        if twice := {*positional, *spare} & kwargs.keys() or set(positional) & set(spare):
            raise TypeError(f"two arguments are called {twice.pop()!r}")
        values = dict(zip(positional + spare, args, strict=True)) | kwargs
        taken, wanted = {each.name for each in own}, []
        for each in losses[len(spare) :]:
            if each.name not in values and isinstance(each.default, Tensor) and _is_batch(each.default, values):
                values[each.name] = each.default
            if each.name in values and each.kind not in _VARIADIC:
                wanted.append(each.name)
            elif each.default is each.empty and each.kind not in _VARIADIC:
                raise TypeError(
                    f"the loss needs {each.name!r}: add it to the call, as in kwargs={{{each.name!r}: ...}}"
                )
        keywords = [name for name in kwargs if name in taken or name not in wanted]
        example = cls(values, tuple(positional), tuple(keywords), loss, tuple(spare), tuple(wanted))
        return example._with_loss_variables()

    def _with_loss_variables(self) -> "Example":
        """In `lambda logits: F.cross_entropy(logits, y)`, y is a part of the batch."""
        if not isinstance(self.loss, types.FunctionType):
            return self
        around, values, variables = inspect.getclosurevars(self.loss), dict(self.values), []
        for variable, value in {**around.globals, **around.nonlocals}.items():
            if _is_batch(value, self.values):
                name = next((name for name, own in self.values.items() if own is value), None)
                name = name or (f"loss.{variable}" if variable in values else variable)
                values[name] = value
                variables.append((variable, name))
        return replace(self, values=values, loss_variables=tuple(variables))

    @property
    def tensors(self) -> dict[str, Tensor]:
        return {
            path: each for name, value in self.values.items() for path, each in tensors_by_name(value, name).items()
        }

    @property
    def settings(self) -> dict[str, Any]:
        """The plain arguments, whose values a file cannot change."""
        return {name: value for name, value in self.values.items() if isinstance(value, bool | int | float | str)}

    def changed(self, change: Callable[[str, Tensor], Tensor]) -> "Example":
        """With `change(name, tensor)` for each tensor. One that is given as two arguments becomes two."""
        values = {}
        for name, value in self.values.items():
            new = {id(each): change(path, each.detach()) for path, each in tensors_by_name(value, name).items()}
            values[name] = copy.deepcopy(value, new) if new else value
        return replace(self, values=values)

    def resized(self, shapes: Mapping[str, tuple[int, ...]]) -> "Example":
        """Each tensor is repeated or cut to its shape, and is a copy that a call may write to."""

        def resize(name: str, tensor: Tensor) -> Tensor:
            for axis, size in enumerate(shapes.get(name, ())):
                if size != tensor.shape[axis]:
                    tensor = tensor.index_select(axis, torch.arange(size) % tensor.shape[axis])
            return tensor.clone(memory_format=torch.contiguous_format)

        return self.changed(resize)

    def arguments(self) -> tuple[Any, ...]:
        """What `run_step` takes after the model."""

        def pick(positional: tuple[str, ...], keywords: tuple[str, ...]) -> tuple[list[Any], dict[str, Any]]:
            return [self.values[name] for name in positional], {name: self.values[name] for name in keywords}

        loss = _rebound(self.loss, {variable: self.values[name] for variable, name in self.loss_variables})
        return *pick(self.positional, self.keywords), loss, *pick(self.loss_positional, self.loss_keywords)


def run_step(model: nn.Module, args: Any, kwargs: Any, loss: Any, loss_args: Any, loss_kwargs: Any) -> Any:
    output = model(*args, **kwargs)
    return output if loss is None else loss(output, *loss_args, **loss_kwargs)


def _parameters(function: Any) -> list[inspect.Parameter]:
    try:
        return list(
            inspect.signature(function.forward if isinstance(function, nn.Module) else function).parameters.values()
        )
    except ValueError:  # a builtin, such as torch.mean
        return []


def _is_batch(value: Any, values: Mapping[str, Any]) -> bool:
    lengths = [each.shape[:1] for each in named_tensors(values).values() if each.dim()]
    return type(value) is Tensor and value.shape[:1] in lengths[:1]


def _rebound(function: Any, variables: dict[str, Any]) -> Any:
    """A twin of the function that finds these values under the names of its free variables."""
    if not variables:
        return function
    code, cells = function.__code__, function.__closure__ or ()
    closure = [
        types.CellType(variables[name]) if name in variables else cell
        for name, cell in zip(code.co_freevars, cells, strict=True)
    ]
    # With the name of its module, Dynamo would look the globals up there.
    module_globals = {name: value for name, value in function.__globals__.items() if name != "__name__"} | variables
    twin = types.FunctionType(code, module_globals, None, function.__defaults__, tuple(closure))
    twin.__kwdefaults__ = function.__kwdefaults__
    return twin
