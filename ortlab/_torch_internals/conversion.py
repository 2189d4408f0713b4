"""Runs Dynamo's converter on one frame. Every setting and patch lasts for that one conversion."""

import contextlib
import logging
import os
import re
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from types import CodeType
from typing import Any, NoReturn
from unittest.mock import patch

import torch
import torch._inductor.config  # the first conversion would import it, on the user's clock
from torch._dynamo import config, convert_frame, exc, guards, output_graph, pgo, trace_rules
from torch._dynamo.hooks import Hooks
from torch._dynamo.variables import builder
from torch._dynamo.variables.misc import AutogradFunctionVariable
from torch._dynamo.variables.tensor import TensorVariable

from .frames import Frame, Verdict
from .modules import TORCH_FOLDER, is_layer_code

Backend = Callable[[torch.fx.GraphModule, Sequence[Any]], Callable[..., Any]]

_UNBOUNDED = 2**30  # the tracer keeps its own bounds
_SETTINGS = {
    "recompile_limit": _UNBOUNDED,
    "accumulated_recompile_limit": _UNBOUNDED,
    "skip_nnmodule_hook_guards": False,
    "skip_tensor_guards_with_matching_dict_tags": False,  # `.double()` changes a weight without touching its dict
    "rewrite_assert_with_torch_assert": False,
    "optimize_ddp": False,
    "trace_numpy": False,
    "nested_graph_breaks": False,
    "capture_scalar_outputs": False,
    "capture_dynamic_output_shape_ops": False,
    "allow_rnn": False,
    "assume_static_by_default": True,
    "automatic_dynamic_shapes": True,
    "do_not_emit_runtime_asserts": True,  # there are none without data-dependent shapes
    "record_runtime_overhead": False,
    "log_compilation_metrics": False,
    "run_gc_after_compile": False,
}
_TRANSFORM_MODULES = ("torch._C._functorch", "torch._functorch", "torch.autograd.forward_ad")


@dataclass(frozen=True, slots=True)
class Obstacle:
    """What Dynamo could not trace."""

    message: str
    source: str


class Untraceable(Exception):
    def __init__(self, obstacle: Obstacle) -> None:
        self.obstacle = obstacle


@dataclass(frozen=True, slots=True)
class Conversion:
    verdict: Verdict
    code: CodeType | None  # runs in place of the frame; None if there was nothing to trace
    graph_break: Obstacle | None


@dataclass(slots=True)
class History:
    """What one wrapper's conversions remember: which sizes have changed, and so become symbolic."""

    sizes: Any = field(default_factory=lambda: defaultdict(pgo.CodeState))
    frames: dict[int, dict[str, Any]] = field(default_factory=lambda: defaultdict(dict))


def is_traceable(code: CodeType) -> bool:
    """Dynamo leaves torch.nn's own code alone unless user code calls it within a trace; we want it everywhere."""
    return is_layer_code(code) or not trace_rules.check(code)


def convert(frame: Frame, backend: Backend, history: History, *, symbolic_numbers: bool) -> Conversion:
    """Raises Untraceable if the frame must run as plain Python."""
    breaks: list[Obstacle] = []

    def checked_backend(graph: torch.fx.GraphModule, example_inputs: Sequence[Any]) -> Callable[..., Any]:
        for node in graph.graph.nodes:
            if (getattr(node.target, "__module__", None) or "").startswith(_TRANSFORM_MODULES):
                raise Untraceable(Obstacle("a torch.func transform", node.meta["source"]))
        return backend(graph, example_inputs)

    hooks = Hooks()
    converter: Any = convert_frame.ConvertFrameAssert(checked_backend, one_graph=False)
    if not is_layer_code(frame.f_code):
        converter = convert_frame.CatchErrorsWrapper(converter, hooks)
    extra = (hooks,) if isinstance(converter, convert_frame.ConvertFrameAssert) else ()
    settings = _SETTINGS | {"specialize_float": not symbolic_numbers, "allow_unspec_int_on_nn_module": symbolic_numbers}
    try:
        with convert_frame.compile_lock, _silence(), config.patch(settings), _patches(history, breaks):
            verdict = converter(frame, None, *extra, history.frames[id(frame.f_code)])
    except exc.BackendCompilerFailed as failure:
        raise failure.inner_exception from None
    except Exception as error:
        raise Untraceable(_obstacle(str(error), getattr(error, "real_stack", None) or ())) from None
    code = verdict.guarded_code.code if verdict.guarded_code else None
    if code is None and not breaks and "graph break" in (verdict.skip_reason or "").lower():
        breaks.append(Obstacle(verdict.skip_reason, ""))
    return Conversion(verdict, code, breaks[-1] if breaks else None)


def failed_guard(entry: Any, frame: Frame) -> str:
    """The first condition of an earlier trace that the frame does not meet, as Dynamo spells it."""
    try:
        with _silence():
            reason = guards.get_guard_fail_reason_helper(entry.guard_manager, frame.f_locals, None, entry.backend)
    except Exception:  # a guard may read an attribute that is gone
        return ""
    return reason.removeprefix("None: ").split("\n")[0]


def called_modules(node: torch.fx.Node) -> Iterator[tuple[int, str]]:
    """The id of each module whose call was traced into, outermost first, and the local variable that led to it."""
    for key, (expression, _) in node.meta.get("nn_module_stack", {}).items():
        identity, variable = re.match(r"\d+", key), re.search(r"L\['(\w+)'\]", expression)
        if identity:
            yield int(identity[0]), variable[1] if variable else ""


def _obstacle(message: str, stack: Sequence[Any]) -> Obstacle:
    users = [entry for entry in stack if not entry.filename.startswith(TORCH_FOLDER)] or stack
    return Obstacle(message, f"{users[-1].filename}:{users[-1].lineno}" if users else "")


@contextlib.contextmanager
def _silence() -> Iterator[None]:
    before = logging.root.manager.disable
    try:
        if "TORCH_LOGS" not in os.environ:
            logging.disable(logging.CRITICAL)
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(before)


def _break_at(what: str) -> Callable[..., NoReturn]:
    def refuse(*args: Any, **kwargs: Any) -> NoReturn:
        raise exc.Unsupported(what, what)

    return refuse


@contextlib.contextmanager
def _patches(history: History, breaks: list[Obstacle]) -> Iterator[None]:
    """Safe under the compile lock, which every torch.compile takes too."""
    call_method = AutogradFunctionVariable.call_method
    compile_subgraph = output_graph.OutputGraph.compile_subgraph
    create_node = output_graph.SubgraphTracer.create_node
    break_at_function = _break_at("a custom autograd Function")

    def call_function_method(self: Any, tx: Any, name: str, *args: Any, **kwargs: Any) -> Any:
        return break_at_function() if name == "apply" else call_method(self, tx, name, *args, **kwargs)

    def note_break(self: Any, tx: Any, reason: Any, *args: Any, **kwargs: Any) -> Any:
        if reason.graph_break:
            breaks.append(_obstacle(reason.reason, reason.user_stack))
        return compile_subgraph(self, tx, reason, *args, **kwargs)

    def create_located_node(self: Any, *args: Any, **kwargs: Any) -> torch.fx.Node:
        node = create_node(self, *args, **kwargs)
        innermost = tx = self.output_graph.current_tx
        while tx is not None and tx.f_code.co_filename.startswith(TORCH_FOLDER):
            tx = getattr(tx, "parent", None)
        tx = tx or innermost
        node.meta["source"] = f"{tx.f_code.co_filename}:{tx.lineno}"
        node.meta["stack_trace"] = ""  # or Dynamo formats a traceback for every node
        return node

    replacements: list[tuple[object, str, object]] = [
        (pgo, "_CODE_STATE", history.sizes),
        (AutogradFunctionVariable, "call_apply", break_at_function),
        (AutogradFunctionVariable, "call_method", call_function_method),
        (TensorVariable, "_method_register_hook", _break_at("a tensor hook")),
        (builder, "is_utils_checkpoint", lambda value: False),
        (output_graph.OutputGraph, "compile_subgraph", note_break),
        (output_graph.SubgraphTracer, "create_node", create_located_node),
        (convert_frame, "get_and_maybe_log_recompilation_reasons", lambda *args, **kwargs: []),
    ]
    with contextlib.ExitStack() as stack:
        for owner, name, replacement in replacements:
            stack.enter_context(patch.object(owner, name, replacement))
        yield
