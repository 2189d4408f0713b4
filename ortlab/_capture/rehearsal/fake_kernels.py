"""Runs operators without doing their work.

Activations are fake. Token ids, masks and positions are small, and libraries branch on them, so those are computed.
For a model that cannot run without the values of its activations, the forward pass is computed too.
"""

import contextlib
import functools
import math
import os
import re
import traceback
import weakref
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from enum import IntEnum
from typing import Any, TypeVar

import torch

from ortlab._base.errors import DEBUG_SWITCH, OrtlabError, describe_own_fault
from ortlab._base.nested import substitute, tensors_in
from ortlab._base.torch_internals import autograd, fakes, tracing
from ortlab._base.torch_internals.dispatch import Operator, Watcher, makes_view, operator_name
from ortlab._base.torch_internals.tracing import written_by
from ortlab._capture.sources import user_place
from ortlab._engine import providers

Line = tuple[str, int]  # a file's name and a line in it
Answers = Mapping[Line, Sequence[Any]]  # what `.item()` gave at each line in a real call
MOST_INTEGERS = 1 << 24  # elements of a tensor that is computed
_MOST_FLOATS = 1 << 10
MOST_VALUES = 1 << 23  # elements of an activation that is computed, for a model that needs its values
_MOST_MADE_UP_BYTES = 1 << 29  # for an operator that can only run on real tensors
_SMALL_BYTES = 1 << 24
_MOST_GUESSES = 100_000
_CHOICES = {"topk", "sort", "argmax", "argmin", "max", "min"}  # their integer results pick along an axis
_INDEXING = re.compile("index|gather|scatter|take|put|embedding")
_Value = TypeVar("_Value")


class Trust(IntEnum):
    """How far the values of a tensor are those of the real step."""

    NONE = 0
    ASSUMED = 1
    FULL = 2


class NeedsAnswers(Exception):
    """The model reads a number from an activation, which only a real call can tell."""


class TooLarge(OrtlabError):
    """A rehearsal of this size would take too much memory or time."""


class TableIndexError(IndexError):
    """The model looks up a row past the end of a table, which a real kernel would refuse too."""


class FakeKernels(Watcher):
    """Stands in for PyTorch's kernels, below the recorder. It writes to no tensor that it did not make or adopt."""

    stays_on = True

    def __init__(
        self,
        faker: fakes.Faker,
        answers: Answers | None,
        assume: Callable[[str], None],
        real_weight: Callable[[torch.Tensor], torch.Tensor] | None = None,
    ) -> None:
        """`assume` is told of each value that had to be made up.

        With `real_weight`, which gives a copy of a fake weight with its values, the forward pass is computed.
        """
        super().__init__()
        self._real_weight = real_weight
        self._faker = faker
        self._answers = answers
        self._assume = assume
        self.has_met_external = False  # a real tensor that needs a gradient, such as a global parameter
        self._trust: weakref.WeakKeyDictionary[torch.UntypedStorage, Trust] = weakref.WeakKeyDictionary()
        self._asked: Counter[Line] = Counter()
        self._previous = ""  # the name of the last operator that was no view

    def adopt(self, value: _Value, trust: Trust = Trust.FULL) -> _Value:
        """Takes the real tensors in the value for the rehearsal's own."""
        for tensor in filter(_is_real, tensors_in(value)):
            self._trust[tensor.untyped_storage()] = trust
        return value

    def copy_of(self, tensor: torch.Tensor) -> torch.Tensor:
        """An equal tensor with memory of its own."""
        trust = self._trust_in(tensor)
        return self.adopt(tensor.detach().clone(), trust) if trust and _is_small(tensor) else self._faker.like(tensor)

    def _is_external(self, tensor: torch.Tensor) -> bool:
        """Whether it is a real tensor that the rehearsal neither made nor was given."""
        return _is_real(tensor) and tensor.untyped_storage() not in self._trust

    def _trust_in(self, tensor: torch.Tensor) -> Trust:
        return self._trust.get(tensor.untyped_storage(), Trust.FULL) if _is_real(tensor) else Trust.NONE

    def observe(self, operator: Operator, args: Any, kwargs: dict[str, Any]) -> Any:
        if operator.namespace in ("prim", "profiler") or fakes.is_tracing():  # Dynamo has fake tensors of its own
            return operator(*args, **kwargs)
        operands = [args[0]] if operator.is_view else tensors_in((args, kwargs))
        self.has_met_external |= any(each.requires_grad and self._is_external(each) for each in operands)
        trust = min(map(self._trust_in, operands), default=Trust.FULL)
        if operator is fakes.READ_SCALAR or operator_name(operator) in ("equal", "allclose"):
            return operator(*args, **kwargs) if trust else self._answer(operator, args[0])
        if operands and _is_real(operands[0]) and (makes_view(operator) or torch.Tag.inplace_view in operator.tags):
            result = operator(*args, **kwargs)
            return self.adopt(result) if operator_name(operator) == "lift_fresh" else result
        if makes_view(operator):
            return self._faker.run(operator, args, kwargs)
        self._previous = operator_name(operator)
        if self._previous == "rand" and not args[0]:  # as for LayerDrop, which then skips no layer
            self._assume("a single random number is taken to be 0.5")
            return self.adopt(torch.full((), 0.5, **kwargs), Trust.ASSUMED)
        self._check_indices(self._previous, args)
        try:
            result = self._on_fakes(operator, args, kwargs)
        except fakes.NeedsValues:
            return self._shaped_by_values(operator, args, kwargs, trust)
        except RuntimeError as error:
            return self._on_made_up_values(operator, args, kwargs, error)
        if self._real_weight and _can_be_computed(operator, args, kwargs, result):
            return self._computed(operator, substitute((args, kwargs), torch.Tensor, self._real_weight), result)
        return self._computed_if_small(operator, args, kwargs, result, trust)

    def _computed(self, operator: Operator, arguments: Any, fake: Any) -> Any:
        """What cannot be computed, such as the result of a weight on the meta device, gets random values."""
        if trust := min(map(self._trust_in, tensors_in(arguments)), default=Trust.FULL):
            with contextlib.suppress(NotImplementedError):  # a kernel that only a GPU has
                return self.adopt(_run_for_real(operator, *arguments), trust)
        self._assume("values that cannot be computed here are taken to be random")
        return self.adopt(substitute(fake, torch.Tensor, _random_like), Trust.ASSUMED)

    def _on_fakes(self, operator: Operator, args: Any, kwargs: dict[str, Any]) -> Any:
        if operator is fakes.ONEDNN_RECURRENT_LAYER:  # its last result has all that it saves, but is empty on fakes
            *results, _ = self._faker.run(operator, args, kwargs)
            x, hidden = args[0], results[0].shape[-1]
            state, widest = (16 * math.ceil(each / 16) for each in (hidden, max(hidden, x.shape[-1])))
            nbytes = x.itemsize * (6 * widest + 4 * state + 5 * hidden)
            return *results, self._faker.empty((*x.shape[:2], nbytes), torch.uint8, fakes.device_of(x))
        if operator_name(operator) == "_grouped_mm" and args[0].dim() == 2:  # on fakes, PyTorch takes only bfloat16
            groups = [len(args[2])] if args[1].dim() == 2 else []
            shape = *groups, len(args[0]), args[1].shape[-1]
            return self._faker.empty(shape, args[0].dtype, fakes.device_of(args[0]))
        return self._faker.run(operator, args, kwargs)

    def _computed_if_small(self, operator: Operator, args: Any, kwargs: Any, result: Any, trust: Trust) -> Any:
        """`result` is the fake one. It stays if the values are unknown, random or too many."""
        name = operator_name(operator)
        written = written_by(operator, args, kwargs)
        is_known = not tracing.is_random(operator) and "empty" not in name
        is_wanted = (is_known and all(map(_is_small, tensors_in(result)))) or (self._real_weight and written)
        if trust and is_wanted and not any(map(self._is_external, written)):
            return self.adopt(_run_for_real(operator, args, kwargs), trust)
        if written:
            self.adopt([each for each in written if not self._is_external(each)], Trust.NONE)
            if isinstance(result, torch.Tensor):
                return written[0]
            return type(result)(written) if result else result
        if name in _CHOICES and args[0].is_floating_point():
            return substitute(result, torch.Tensor, functools.partial(self._spread_evenly, args[0].numel()))
        return result

    def _spread_evenly(self, candidates: int, choice: torch.Tensor) -> torch.Tensor:
        """A router then sends as many tokens to each expert."""
        if choice.is_floating_point() or not _is_small(choice) or not choice.numel():
            return choice
        is_ranking = self._previous in ("topk", "sort") and choice.dim() > 0
        count = candidates // (choice.numel() // (choice.shape[-1] if is_ranking else 1))
        values = torch.arange(choice.numel(), device=fakes.device_of(choice)) % count
        return self.adopt(values.view(choice.shape), Trust.ASSUMED)

    def _check_indices(self, name: str, args: Any) -> None:
        """A fake table would not notice a position past its end, which is where a model's longest length shows."""
        indices = [args[1]] if name == "embedding" else args[1][:1] if name == "index" else []
        for index in indices:
            is_known = index is not None and index.numel() and self._trust_in(index) is Trust.FULL
            if is_known and index.dtype != torch.bool and (most := int(index.max())) >= args[0].shape[0]:
                raise TableIndexError(f"index {most} is out of range for a table of {args[0].shape[0]} rows")

    def _shaped_by_values(self, operator: Operator, args: Any, kwargs: Any, trust: Trust) -> Any:
        name = operator_name(operator)
        masks = [each for each in tensors_in(args[1:]) if each.dtype == torch.bool]
        if name in ("index", "masked_select"):
            trust = min(map(self._trust_in, masks), default=trust)
        self._assume(f"the size of `{name}` depends on data, and is taken {_SIZE_TAKEN[trust]}")
        if name == "index":
            indices = [part for each in args[1] for part in self._positions(each)]
            result = self._on_fakes(operator, (args[0], indices), {})
            return self._computed_if_small(operator, args, kwargs, result, min(trust, self._trust_in(args[0])))
        if name == "masked_select":
            count = int(self._with_values(args[1]).expand(torch.broadcast_shapes(args[0].shape, args[1].shape)).sum())
            return self._faker.empty((count,), args[0].dtype, fakes.device_of(args[0]))
        made_up = functools.partial(self._with_values, is_distinct="unique" in name)
        args, kwargs = substitute((args, kwargs), torch.Tensor, made_up)
        return self.adopt(operator(*args, **kwargs), max(trust, Trust.ASSUMED))

    def _positions(self, index: torch.Tensor | None) -> Sequence[torch.Tensor | None]:
        if index is None or index.dtype != torch.bool:
            return [index]
        count = int(index.sum()) if self._trust_in(index) else index.numel()
        return [self._faker.empty((count,), torch.int64, fakes.device_of(index))] * index.dim()

    def _with_values(self, tensor: torch.Tensor, is_distinct: bool = False) -> torch.Tensor:
        if self._trust_in(tensor):
            return tensor
        if tensor.numel() * tensor.itemsize > _MOST_MADE_UP_BYTES:
            raise TooLarge(f"a size depends on the values of a {list(tensor.shape)} tensor; pass a smaller call")
        device = fakes.device_of(tensor)
        if is_distinct:
            return torch.arange(tensor.numel(), device=device).to(tensor.dtype).view(tensor.shape)
        return torch.ones(tensor.shape, dtype=tensor.dtype, device=device)

    def _on_made_up_values(self, operator: Operator, args: Any, kwargs: Any, error: Exception) -> Any:
        """There is no kernel for fakes, or it is stricter than the real one. If the input is bad, that raises too."""
        size = sum(each.numel() * each.itemsize for each in tensors_in((args, kwargs)))
        has_no_kernel = isinstance(error, fakes.NoKernel) or operator.namespace != "aten"
        if tracing.is_random(operator) or not (has_no_kernel or size < _SMALL_BYTES):
            raise error
        if size > _MOST_MADE_UP_BYTES:
            raise TooLarge(f"{operator} cannot run on fake tensors, and is too large to run; pass a smaller call")

        def made_up(tensor: torch.Tensor) -> torch.Tensor:
            if self._trust_in(tensor):
                return tensor.clone()
            return torch.zeros(tensor.shape, dtype=tensor.dtype, device=fakes.device_of(tensor))

        real_args, real_kwargs = substitute((args, kwargs), torch.Tensor, made_up)
        result = operator(*real_args, **real_kwargs)
        written = written_by(operator, args, kwargs)
        if written and isinstance(result, torch.Tensor):
            return written[0]
        return substitute(result, torch.Tensor, self._faker.like)

    def _answer(self, operator: Operator, tensor: torch.Tensor) -> Any:
        if self._answers is None:
            raise NeedsAnswers
        line = user_place()
        self._asked[line] += 1
        if operator is fakes.READ_SCALAR and (known := self._answers.get(line)):
            self._assume("a number is read from an activation, and is taken to be that of a real call")
            return known[min(self._asked[line], len(known)) - 1]
        if self._asked[line] > _MOST_GUESSES:
            raise TooLarge(f"{line[0]}:{line[1]} keeps asking for the values of activations, and fakes have none")
        is_bool = tensor.dtype == torch.bool or operator is not fakes.READ_SCALAR
        guess: float = 1.0 if tensor.is_floating_point() else 1
        if is_bool:  # most ask whether all values are sound, or whether any is not
            guess = self._previous in ("all", "_is_all_true")
        self._assume(f"a number is read from an activation, and is taken to be {guess}")
        return guess


_SIZE_TAKEN = {
    Trust.NONE: "to be the largest possible",
    Trust.ASSUMED: "with all choices, such as a router's, spread evenly",
    Trust.FULL: "from the values of this call",
}


def answers_of(call: Callable[[], Any]) -> Answers:
    """Runs it for real, without gradients."""
    answers: dict[Line, list[Any]] = {}

    def observe(operator: Operator, args: Any, kwargs: Any) -> Any:
        result = operator(*args, **kwargs)
        if operator is fakes.READ_SCALAR:
            answers.setdefault(user_place(), []).append(result)
        return result

    with torch.no_grad():
        Watcher(observe).run(call)
    return answers


def is_models_error(error: Exception) -> bool:
    """Whether an error in a rehearsal is the model's, and not a fault of ours.

    We reach the model, its operators and its optimizer only by calling PyTorch or a trace, or by copying them. So an
    error is the model's if the innermost of our functions was in such a call.
    """
    modules = [frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_tb(error.__traceback__)]
    at = max(at for at, name in enumerate(modules) if name.startswith("ortlab."))
    called = [name.partition(".")[0] for name in modules[at + 1 : at + 2]]
    is_in_trace = bool(called) and modules[at] == "ortlab._capture.tracer"
    return isinstance(error, TableIndexError) or is_in_trace or called in (["torch"], ["copy"])


def own_fault(error: Exception) -> str:
    """Puts a fault of ours into words. With ORTLAB_DEBUG=1 it is raised instead."""
    if os.environ.get(DEBUG_SWITCH) == "1":
        raise error
    fault = describe_own_fault(error, "rehearsing the call")
    return f"{fault}. This is a fault in ortlab, not in your model; {DEBUG_SWITCH}=1 raises it"


def _run_for_real(operator: Operator, args: Any, kwargs: dict[str, Any]) -> Any:
    """An estimate tries lengths that a model may refuse. On a GPU, a bad index would spoil the whole process."""
    home = providers.default().device
    is_elsewhere = any(each.device != home for each in tensors_in(args))
    if is_elsewhere and _INDEXING.search(operator_name(operator)):
        copied_args, copied_kwargs = substitute((args, kwargs), torch.Tensor, lambda each: each.to(home, copy=True))
        operator(*copied_args, **copied_kwargs)
    return operator(*args, **kwargs)


def _can_be_computed(operator: Operator, args: Any, kwargs: dict[str, Any], result: Any) -> bool:
    is_forward = torch.is_grad_enabled() or autograd.running_node_number() is None  # or a checkpoint's second run
    is_small = all(each.numel() <= MOST_VALUES for each in tensors_in(result))
    return is_forward and is_small and not written_by(operator, args, kwargs)


def _random_like(fake: torch.Tensor) -> torch.Tensor:
    made = torch.empty_strided(fake.shape, fake.stride(), dtype=fake.dtype, device=fakes.device_of(fake))
    return made.uniform_() if made.is_floating_point() else made.zero_()


def _is_real(tensor: torch.Tensor) -> bool:
    return not fakes.is_fake(tensor) and tensor.layout == torch.strided and not tensor.is_meta


def _is_small(tensor: torch.Tensor) -> bool:
    is_float = tensor.is_floating_point() or tensor.is_complex()
    return tensor.layout == torch.strided and tensor.numel() <= (_MOST_FLOATS if is_float else MOST_INTEGERS)
