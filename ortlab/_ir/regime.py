"""Lets one fragment be written in different ways: for different providers, and for short inputs and long ones."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from .dims import Bindings, Dim, evaluate, tidy
from .precision import INPUT_TYPES, RESULT_TYPES

Question = tuple[Dim, int] | None  # whether a size is above a limit; None asks whether the call is strict
Conditions = frozenset[tuple[Question, bool]]


class GraphTarget:
    """The half of a provider that is asked while a graph is written. `_engine/providers` has the rest."""

    opset = 18
    input_types: frozenset[torch.dtype] = INPUT_TYPES
    result_types: frozenset[torch.dtype] = RESULT_TYPES
    refused_operators: Mapping[str, str] = {}  # though they have a rule: why, by their names in ATen
    passes: Sequence[Callable[..., Any]] = ()  # each is applied to every node of a joint graph, in this order
    has_gradient_kernels = False  # those of ORT's training build; without them they are written out
    has_float64 = True
    is_asynchronous = False  # runs are only queued, so to read a value is to wait for the device
    scales_products = True  # a factor may move into a product
    rounds_factors = False  # its products take half operands, so it keeps the copies that autocast makes
    longest_sum = 1 << 12  # ORT adds in sequence, so a longer sum loses digits that PyTorch keeps
    has_pytorch = True  # to run a region whose values turn out to be unfit for ORT
    long_attention: Callable[..., Any] | None = None  # hands it to PyTorch's kernel; otherwise it runs in tiles
    few_queries = 64  # with more of these and of keys, attention is long, and its weights are not kept
    few_keys = 256
    few_classes = 256  # up to which a second copy of the logits is no larger than an activation

    def node_refusal(self, graph: Any, node: Any) -> str:
        """Why an operator stays in PyTorch if its rule writes this node, or ""."""
        return ""

    def cuts(self, graph: Any, nodes: Sequence[Any]) -> set[int]:
        """Before which of a pass's nodes a new session must begin."""
        return set()

    def seconds(self, op: str, work: int) -> float:
        """What one node takes. `work` is the FLOPs of a "MatMul", and the elements of any other operator."""
        raise NotImplementedError


ANYWHERE = GraphTarget()  # for a graph of standard operators that no region runs


class Regime:
    """Answers a rule's questions from the call that needs the graph, and remembers them.

    The graph then serves every call that gives the same answers. Without a call, symbolic sizes count as small.
    """

    def __init__(
        self, provider: GraphTarget = ANYWHERE, bindings: Bindings | None = None, is_strict: bool = False
    ) -> None:
        self.provider = provider
        self._bindings = bindings
        self._is_strict = is_strict
        self.conditions: Conditions = frozenset()

    def exceeds(self, size: Dim, limit: int) -> bool:
        size = tidy(size)
        if isinstance(size, int):
            return size > limit
        return self._bindings is not None and self._ask((size, limit))

    def is_strict(self) -> bool:
        """Whether all work must stay in ORT, even where PyTorch is quicker."""
        return self._ask(None)

    def meets(self, conditions: Conditions) -> bool:
        return all(self._answer(question) == answer for question, answer in conditions)

    def _ask(self, question: Question) -> bool:
        answer = self._answer(question)
        self.conditions |= {(question, answer)}
        return answer

    def _answer(self, question: Question) -> bool:
        if question is None:
            return self._is_strict
        size, limit = question
        return evaluate(size, self._bindings or {}) > limit
