"""The example call of an export: which of its tensors go to the model and to the loss, and how PyTorch runs it."""

import contextlib
import copy
import inspect
import re
import traceback
import types
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from inspect import Parameter
from typing import Any

import torch
from torch import Tensor, nn

from ortlab._base.errors import OrtlabError, first_line
from ortlab._base.nested import is_scalar, map_tensors, named_tensors, own_loss, with_tensors
from ortlab._capture.sources import user_line
from ortlab._engine.providers.file import FILE
from ortlab._engine.recompute.spec import RecomputeSpec
from ortlab._ir.precision import HALF, computed_in
from ortlab._tools.snapshot import Snapshot

from .files import LOSS
from .randomness import seeded_draws

Axis = tuple[str, int]  # a tensor of the batch, and one of its axes
GIVE_A_LOSS = "give a loss: --loss F.cross_entropy (in Python, loss=F.cross_entropy)"
_POSITIONAL = Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD


def tensors_of(model: nn.Module) -> dict[str, Tensor]:
    """Every tensor of the model by its key: the `state_dict`, and the weights and buffers that this leaves out."""
    listed = {key: each for key, each in model.state_dict(keep_vars=True).items() if isinstance(each, Tensor)}
    seen = set(map(id, listed.values()))
    others = *model.named_parameters(), *model.named_buffers()
    return listed | {key: each for key, each in others if id(each) not in seen}


def tensors_by_name(value: Any, name: str) -> dict[str, Tensor]:
    """Names each tensor in a value as the file does: `batch["x"][0]` is called `batch.x.0`."""
    value = value._asdict() if hasattr(value, "_asdict") else value
    found = named_tensors(value, name)
    return {re.sub(r"""\[['"]?(.*?)['"]?\]""", r".\1", path).lstrip("."): each for path, each in found.items()}


@dataclass(frozen=True)
class Example:
    """A call of the model and then of the loss, with every argument by name. `export` makes it from its own."""

    values: Mapping[str, Any]
    positional: Sequence[str]
    keywords: Sequence[str]
    loss: Callable[..., Any] | None
    loss_positional: Sequence[str]  # after the model's output
    loss_keywords: Sequence[str]
    loss_variables: Mapping[str, str]  # for a variable around the loss, the value that takes its place
    borrowed: Sequence[str]  # values that were not in the call, but among the loss's variables or defaults
    gives_outputs: bool = False  # a step's results then hold the model's output too

    @classmethod
    def of(cls, model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], loss: Any) -> "Example":
        """What `forward` does not take goes to the loss."""
        args, kwargs = with_tensors((args, kwargs), lambda tensor: tensor)  # the model may change an argument
        of_forward = _parameters(model.forward)
        of_loss = _parameters(loss)[1:] if loss else []
        positional = [each.name for each in of_forward if each.kind in _POSITIONAL][: len(args)]
        if rest := next((each.name for each in of_forward if each.kind is Parameter.VAR_POSITIONAL), None):
            positional += [f"{rest}.{at}" for at in range(len(args) - len(positional))]  # `rest.0`, `rest.1` and so on
        loss_positional = [each.name for each in of_loss if each.kind in _POSITIONAL][: len(args) - len(positional)]
        if (places := len(positional) + len(loss_positional)) < len(args):
            takers = "forward and the loss take" if loss else "forward takes"
            cure = "" if loss else f". If the rest are labels, {GIVE_A_LOSS}"
            raise TypeError(f"there are {len(args)} positional arguments, but {takers} {places}{cure}")
        names = [*positional, *loss_positional, *kwargs]
        if twice := next((name for name in names if names.count(name) > 1), None):
            raise TypeError(f"two arguments are called {twice!r}")
        values = dict(zip(names, (*args, *kwargs.values()), strict=True))
        loss_keywords = _keywords_of_loss(of_loss[len(loss_positional) :], values)
        loss_variables = _variables_of_loss(loss, values)
        forward_names = {each.name for each in of_forward}
        takes_any = any(each.kind is Parameter.VAR_KEYWORD for each in of_forward)
        if of_forward and not takes_any and (unknown := sorted(kwargs.keys() - {*forward_names, *loss_keywords})):
            cure = ", and neither has the loss" if loss else f". If it is a label, {GIVE_A_LOSS}"
            raise TypeError(f"forward has no argument {unknown[0]!r}{cure}")
        values = {name: _without_shared_tensors(value, name) for name, value in values.items()}
        keywords = [name for name in kwargs if name in forward_names or name not in loss_keywords]
        borrowed = [name for name in values if name not in names]
        return cls(values, positional, keywords, loss, loss_positional, loss_keywords, loss_variables, borrowed)

    @property
    def tensors(self) -> dict[str, Tensor]:
        return {
            path: each for name, value in self.values.items() for path, each in tensors_by_name(value, name).items()
        }

    def resized(self, shapes: Mapping[str, tuple[int, ...]]) -> "Example":
        """Each tensor is repeated or cut to its shape. It is a copy that a call may write to, and is never half."""

        def resize(name: str, tensor: Tensor) -> Tensor:
            for axis, size in enumerate(shapes.get(name, ())):
                if size != tensor.shape[axis]:
                    tensor = tensor.index_select(axis, torch.arange(size) % tensor.shape[axis])
            return tensor.to(computed_in(tensor.dtype)).clone(memory_format=torch.contiguous_format)

        values = {}
        for name, value in self.values.items():  # so a tensor that is given as two arguments becomes two
            new = {id(each): resize(path, each.detach()) for path, each in tensors_by_name(value, name).items()}
            values[name] = copy.deepcopy(value, new) if new else value
        return replace(self, values=values)

    def arguments(self, loss_globals: dict[str, Any]) -> tuple[Any, ...]:
        """What `run_step` takes after the model. A loss that reads the batch from outside gets these globals.

        If a borrowed value is taken out of `values`, the loss finds it where it did before: a constant of the file.
        """
        values = self.values

        def pick(positional: Sequence[str], keywords: Sequence[str]) -> tuple[list[Any], dict[str, Any]]:
            return [values[name] for name in positional], {name: values[name] for name in keywords if name in values}

        variables = {variable: values[name] for variable, name in self.loss_variables.items() if name in values}
        loss = _rebound(self.loss, variables, loss_globals) if variables else self.loss
        return *pick(self.positional, self.keywords), loss, *pick(self.loss_positional, self.loss_keywords)

    def results(self, output: Any, loss: Any) -> dict[str, Tensor]:
        """What `run_step` returned, by the names of the file's outputs. An inference model's keys stand alone."""
        if self.loss is not None:
            return {LOSS: loss} | (tensors_by_name(output, "output") if self.gives_outputs else {})
        has_keys = hasattr(output, "_asdict") or not isinstance(output, Tensor | tuple | list)
        return tensors_by_name(output, "" if has_keys else "output")


def run_step(model: nn.Module, args: Any, kwargs: Any, loss: Any, loss_args: Any, loss_kwargs: Any) -> tuple[Any, Any]:
    """The model's output, and the loss if there is one."""
    output = model(*args, **kwargs)
    return output, None if loss is None else loss(output, *loss_args, **loss_kwargs)


def _parameters(function: Any) -> list[Parameter]:
    function = function.forward if isinstance(function, nn.Module) else function
    try:
        return list(inspect.signature(function).parameters.values())
    except ValueError:  # a builtin, such as torch.mean
        return []


def _keywords_of_loss(parameters: list[Parameter], values: dict[str, Any]) -> list[str]:
    """The names that the loss is given. A default that belongs to the batch, as in `y=y`, joins `values`."""
    named = [each for each in parameters if each.kind not in (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)]
    for each in named:
        if _is_as_long_as_batch(each.default, values):
            values.setdefault(each.name, each.default)
        elif each.default is each.empty and each.name not in values:
            raise TypeError(f"the loss needs {each.name!r}: add it to the call, as in kwargs={{{each.name!r}: ...}}")
    return [each.name for each in named if each.name in values]


def _variables_of_loss(loss: Any, values: dict[str, Any]) -> dict[str, str]:
    """In `lambda logits: F.cross_entropy(logits, y)`, y is a part of the batch, and joins `values` if it is not there.

    Returns the name of the value that takes each such variable's place.
    """
    names = {}
    given = {id(value): name for name, value in reversed(values.items())}
    if isinstance(loss, types.FunctionType):
        around = inspect.getclosurevars(loss)
        for variable, value in {**around.globals, **around.nonlocals}.items():
            if _is_as_long_as_batch(value, values):
                names[variable] = given.get(id(value), f"loss.{variable}" if variable in values else variable)
                values[names[variable]] = value
    return names


def _is_as_long_as_batch(value: Any, values: Mapping[str, Any]) -> bool:
    """The first tensor of the call tells the batch's size."""
    first = next((each for each in named_tensors(values).values() if each.dim()), None)
    return type(value) is Tensor and first is not None and value.shape[:1] == first.shape[:1]


def _without_shared_tensors(value: Any, name: str) -> Any:
    """In `{"inputs": tokens, "labels": tokens}` one tensor is two inputs of the file, which may be fed differently."""
    tensors = tensors_by_name(value, name)
    if len(set(map(id, tensors.values()))) < len(tensors):
        value = map_tensors(value, Tensor.detach)  # which gives a new object at each place that it can reach
    first_names: dict[int, str] = {}
    for path, tensor in tensors_by_name(value, name).items():
        if (first := first_names.setdefault(id(tensor), path)) != path:
            raise OrtlabError(f"{first} and {path} are one tensor, but two inputs of the file; .clone() one of them")
    return value


def _rebound(function: Any, variables: dict[str, Any], module_globals: dict[str, Any]) -> Any:
    """A twin of the function that finds these values under the names of its free variables."""
    cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
    closure = tuple(types.CellType(variables[name]) if name in variables else cell for name, cell in cells)
    # With the name of its module, Dynamo would look the globals up there.
    module_globals |= {name: value for name, value in function.__globals__.items() if name != "__name__"} | variables
    twin = types.FunctionType(function.__code__, module_globals, None, function.__defaults__, closure)
    twin.__kwdefaults__ = function.__kwdefaults__
    return twin


class PyTorchFails(Exception):
    """Plain PyTorch cannot run the call at these sizes, or gets a loss that is not finite."""


@contextlib.contextmanager
def pytorchs_errors() -> Iterator[None]:
    """Turns an error of the user's call into `PyTorchFails`. No code of ours may run in the block."""
    try:
        yield
    except MemoryError:
        raise
    except Exception as error:  # any error of the user's model
        *_, (innermost, _) = traceback.walk_tb(error.__traceback__)
        line = user_line(innermost)
        where = f" at {line}" if line else ""
        raise PyTorchFails(f"{type(error).__name__}{where}: {first_line(error)}") from error


@dataclass(frozen=True)
class Job:
    """What one call of `export` is asked to write: a plain model, its example and, for a step, a loss in that."""

    model: nn.Module
    example: Example
    optimizer: torch.optim.Optimizer | None
    recompute: RecomputeSpec
    gives_norm: bool
    rewind: Callable[[], None] = lambda: None  # undoes what calls have changed

    @property
    def is_step(self) -> bool:
        return self.example.loss is not None

    @property
    def kind(self) -> str:
        """As the file's metadata gives it."""
        if not self.is_step:
            return "inference"
        return "training step" if self.optimizer else "gradients"

    def call(self, example: Example, seed: int) -> dict[str, Any]:
        """Runs the example in plain PyTorch. Watching its draws also keeps a wrapper inside the model from running."""
        arguments = example.resized({}).arguments({})
        with seeded_draws(seed), pytorchs_errors():
            output, loss = run_step(self.model, *arguments)
        results = example.results(output, loss)
        if not results:
            raise OrtlabError(f"the model returns a {type(output).__name__} with no tensor in it")
        if self.is_step and not is_scalar(loss):
            if example.loss is own_loss:
                raise OrtlabError(f"the model returns no loss to train on. Pass it labels, or {GIVE_A_LOSS}")
            found = f"has shape {list(loss.shape)}" if isinstance(loss, torch.Tensor) else f"is {loss!r:.40}"
            raise OrtlabError(f"a training step needs a loss with one element, and this one {found}")
        return results

    def warm_up(self, example: Example) -> None:
        """A first call fills caches, after which the trace is that of every later call."""
        self.rewind()
        self.call(example, 0)

    def runs(self, example: Example) -> bool:
        """Whether PyTorch takes the example at all."""
        with contextlib.suppress(PyTorchFails), warnings.catch_warnings(action="ignore"):  # of sizes that nobody gave
            self.warm_up(example)
            return True
        return False


@contextlib.contextmanager
def prepared(job: Job) -> Iterator[Job]:
    """The job as it is traced and checked. At the end of the block, all that it has changed is put back.

    It is in float32, since NumPy has no bfloat16 and ORT would widen it anyway. An inference model is in eval mode.
    """
    model = job.model
    fused_encoders = torch.backends.mha.get_fastpath_enabled()
    # A classifier of transformers notes on its first call what kind of labels it has.
    configs = [vars(each.config) for each in nn.Module.modules(model) if hasattr(vars(each).get("config"), "__dict__")]
    with contextlib.ExitStack() as stack:
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.autocast(FILE.device_type, enabled=False))
        snapshot = stack.enter_context(Snapshot(model, configs))
        stack.enter_context(torch.set_grad_enabled(job.is_step))
        stack.callback(torch.backends.mha.set_fastpath_enabled, fused_encoders)
        torch.backends.mha.set_fastpath_enabled(False)  # that path is one operator on nested tensors

        def rewind() -> None:
            snapshot.rewind()
            torch.clear_autocast_cache()  # its copies of the weights would last as long as the autocast block above
            for tensor in *model.parameters(), *model.buffers():
                if tensor.dtype in HALF:
                    tensor.data = tensor.data.float()
            if not job.is_step:
                model.eval()

        job = replace(job, rewind=rewind)
        with snapshot.taking_in_others():  # the loss may call other modules
            job.warm_up(job.example)
        yield job
