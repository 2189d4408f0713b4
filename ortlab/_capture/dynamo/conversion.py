"""Runs Dynamo's converter on one frame. Every setting and patch lasts for that one conversion."""

import ast
import contextlib
import functools
import gc
import importlib
import itertools
import re
import sys
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from types import CodeType, SimpleNamespace
from typing import Any

import torch
from torch._dynamo import config, convert_frame, exc, guards, pgo, trace_rules
from torch._dynamo.hooks import Hooks
from torch.fx.experimental import _config as size_config

from ortlab._base.attributes import replaced
from ortlab._base.errors import OrtlabWarning, describe_own_fault, report_own_fault
from ortlab._base.folders import TORCH_FOLDER
from ortlab._base.torch_internals.frames import Frame, Verdict
from ortlab._base.torch_internals.modules import is_layer_code
from ortlab._base.torch_internals.older_torch import BEFORE_2_13
from ortlab._base.torch_internals.silence import silence

from .patches.members import ClassMembers
from .patches.shared import Assumption, CallSite, PatchState, Refused
from .patches.table import in_this_release, patched
from .patches.value_guards import is_written

Backend = Callable[[torch.fx.GraphModule, Sequence[Any]], Callable[..., Any]]

_UNBOUNDED = 2**30  # the tracer keeps its own bounds
_YOUNG_OBJECTS = 20_000 if sys.version_info < (3, 14) else 0  # 3.14 may have no middle generation
_SETTINGS = {
    "recompile_limit": _UNBOUNDED,
    "accumulated_recompile_limit": _UNBOUNDED,
    "skip_nnmodule_hook_guards": False,
    "skip_tensor_guards_with_matching_dict_tags": False,  # `.double()` changes a weight without touching its dict
    "use_recursive_dict_tags_for_guards": False,  # it misses changed attributes
    "skip_guards_on_constant_func_defaults": False,
    "rewrite_assert_with_torch_assert": False,
    "optimize_ddp": False,
    "trace_numpy": False,
    "nested_graph_breaks": False,
    "capture_scalar_outputs": False,
    "capture_dynamic_output_shape_ops": False,
    "allow_rnn": False,
    "automatic_dynamic_shapes": True,
    "do_not_emit_runtime_asserts": True,  # there are none without data-dependent shapes
    "record_runtime_overhead": False,
    "log_compilation_metrics": False,
    "run_gc_after_compile": False,
    "invalidate_compile_context_weakrefs": True,  # `swap_tensors` refuses a weight that is referred to weakly
    "use_lamba_guard_for_object_aliasing": False,  # the other kind is quicker to make
    "side_effect_replay_policy": "silent",
}


@dataclass(slots=True)
class History:
    """What earlier conversions have taught Dynamo about one wrapper. Its tracer keeps it."""

    sizes: Any = field(default_factory=lambda: defaultdict(pgo.CodeState))  # those that change become symbolic
    frames: dict[int, dict[str, Any]] = field(default_factory=lambda: defaultdict(dict))
    # Calls on the way to a graph break met in this call of the model. Each enclosing frame would find it anew.
    calls_that_break: dict[CallSite, Any] = field(default_factory=dict)
    members: list[ClassMembers] = field(default_factory=list)  # guards hold these only weakly
    finalizers: list[weakref.finalize] = field(default_factory=list)

    def finalize(self, *args: Any) -> weakref.finalize:
        """Dynamo ties each trace's guards to the life of every class and function that they name."""
        self.finalizers.append(weakref.finalize(*args))
        return self.finalizers[-1]

    def release(self) -> None:
        for finalizer in self.finalizers:
            finalizer.detach()


@dataclass(frozen=True, slots=True)
class Obstacle:
    """What Dynamo could not trace."""

    message: str
    source: tuple[str, int] | None = None
    fault: Exception | None = None  # an error of ortlab's or Dynamo's own; the message then says so in plain words


class Untraceable(exc.TorchDynamoException):
    """Dynamo made no trace of the frame, for the reason that it carries."""

    def __init__(self, obstacle: Obstacle) -> None:
        self.obstacle = obstacle


@dataclass(frozen=True, slots=True)
class Conversion:
    """What Dynamo made of one frame."""

    verdict: Verdict
    code: CodeType | None  # runs in place of the frame; None if there was nothing to trace
    graph_break: Obstacle | None
    has_side_effects: bool


@functools.cache
def warm_up() -> None:
    """Does the imports that would otherwise slow the first call."""
    torch.compiler.list_backends()
    importlib.import_module("torch._inductor.config")
    trace_rules.get_torch_obj_rule_map()


def check_dynamo() -> str | None:
    """Why nothing can be traced, if this version of torch lacks a name that ortlab patches or sets."""
    try:
        for owner, name, _ in in_this_release():
            getattr(owner, name)
        for name in _SETTINGS:
            getattr(config, name)
    except (AttributeError, ImportError) as error:
        return report_own_fault(error, f"looking for its hooks in torch {torch.__version__}")
    return None


def is_traceable(frame: Frame) -> bool:
    """Dynamo leaves torch.nn's own code alone unless user code calls it within a trace; we want it everywhere."""
    allowed = is_layer_code(frame.f_code) or not trace_rules.check(frame.f_code)
    return allowed and convert_frame.has_tensor_in_frame(frame)


def convert(
    frame: Frame,
    backend: Backend,
    history: History,
    *,
    symbolic_numbers: bool,
    symbolic_sizes: bool = False,
    may_break: Callable[[], bool],
    on_branch: Callable[[Assumption], None] = lambda _: None,
) -> Conversion:
    """Traces the frame, and raises Untraceable if it must run as plain Python.

    With `symbolic_sizes` every size of an input is a variable at once, and otherwise only once it has changed.
    `may_break` is asked at a graph break, and `on_branch` is told of each branch on a symbolic size.
    """
    breaks: list[Obstacle] = []
    foreseen: list[Obstacle] = []

    def would_break(site: CallSite) -> bool:
        if obstacle := history.calls_that_break.get(site):
            foreseen.append(obstacle)
        return obstacle is not None

    def obstacle_of(message: str, stack: Sequence[Any]) -> Obstacle:
        if foreseen:
            return foreseen[0]
        users = [entry for entry in stack if not entry.filename.startswith(TORCH_FOLDER)] or stack
        obstacle = Obstacle(message, (users[-1].filename, users[-1].lineno) if users else None)
        for caller, callee in itertools.pairwise(stack[1:]):
            history.calls_that_break[caller.filename, caller.lineno, callee.filename, callee.name] = obstacle
        return obstacle

    def on_break(reason: Any) -> None:
        breaks.append(obstacle_of(reason.reason, reason.user_stack))
        if not may_break():
            raise Untraceable(breaks[-1])

    shared = PatchState(on_break, would_break, on_branch)
    has_begun = False
    hooks = Hooks()
    frame_state = history.frames[id(frame.f_code)]
    converter: Any = convert_frame.ConvertFrameAssert(backend, one_graph=False)
    settings = _SETTINGS | {
        "assume_static_by_default": not symbolic_sizes,
        "specialize_float": not symbolic_numbers,
        "allow_unspec_int_on_nn_module": symbolic_numbers,
        "allow_empty_graphs": frame.f_code.co_name == "forward",  # it may have work to do in another mode
    }
    try:
        with (
            using_fake_tensors(),
            config.patch(settings),
            # Sizes that are equal by chance stay apart.
            size_config.patch(use_duck_shape=not symbolic_sizes),  # type: ignore[attr-defined]
            replaced(guards, "weakref", SimpleNamespace(**vars(weakref) | {"finalize": history.finalize})),
            replaced(pgo, "_CODE_STATE", history.sizes),
            patched(shared),
        ):
            has_begun = True
            if is_layer_code(frame.f_code):
                verdict = converter(frame, None, hooks, frame_state)
            else:  # with the checks that would turn layer code away
                verdict = convert_frame.CatchErrorsWrapper(converter, hooks)(frame, None, frame_state)
    except Exception as error:
        cause = error.inner_exception if isinstance(error, exc.BackendCompilerFailed) else error
        if isinstance(cause, OrtlabWarning | MemoryError):  # the user may have made our warnings errors
            raise cause from None
        if cause is not error or not has_begun or _is_crash(error):
            shared.faults.append(cause)
        if not shared.faults:
            obstacle = breaks[-1] if breaks else obstacle_of(str(error), getattr(error, "real_stack", None) or ())
            raise Untraceable(obstacle) from None
    if shared.faults:
        raise Untraceable(Obstacle(describe_own_fault(shared.faults[0], "tracing"), fault=shared.faults[0]))
    code = verdict.guarded_code.code if verdict.guarded_code else None
    # Dynamo gives no other sign of a break that made it skip the whole frame.
    if code is None and not breaks and "graph break" in (getattr(verdict, "skip_reason", None) or "").lower():
        raise Untraceable(Obstacle(verdict.skip_reason))
    history.members.append(shared.members)
    return Conversion(verdict, code, breaks[-1] if breaks else None, shared.has_side_effects)


# CPython maps a new piece of stack for a call that does not fit, and unmaps it on return, which Dynamo's deep recursion
# would do thousands of times. A frame of this size brings a piece with room for all of it.
convert.__code__ = convert.__code__.replace(co_stacksize=1 << 16)


def _is_crash(error: Exception) -> bool:
    """Dynamo also calls it an internal error when one of our patches gives a frame up."""
    is_internal = isinstance(error, exc.InternalTorchDynamoError | AssertionError)
    return is_internal and not isinstance(error.__context__, Untraceable | Refused)


@contextlib.contextmanager
def using_fake_tensors() -> Iterator[None]:
    """For a conversion, and for later work on its graph or its guards."""
    with convert_frame.compile_lock, silence():
        yield


@contextlib.contextmanager
def collecting_young_objects() -> Iterator[None]:
    """A trace makes millions of objects in cycles, some of which hold the frame's tensors.

    Left until its end, they would spread the few that stay over a heap that cannot shrink. A full collection is slow,
    so none of them may reach the oldest generation.
    """
    thresholds = gc.get_threshold()
    with contextlib.ExitStack() as stack:
        if gc.isenabled() and thresholds[:2] != (_YOUNG_OBJECTS, _UNBOUNDED):  # another thread may be tracing
            gc.collect(0)  # or the user's finalizers would run within the trace, where tensors turn fake
            stack.callback(gc.set_threshold, *thresholds)
            stack.callback(gc.collect, 1)
            gc.set_threshold(_YOUNG_OBJECTS, _UNBOUNDED, _UNBOUNDED)
        yield


def failed_guard(entry: Any, frame: Frame) -> str:
    """The first condition of an earlier trace that the frame does not meet, as Dynamo spells it."""
    try:
        with using_fake_tensors():
            reason = guards.get_guard_fail_reason_helper(entry.guard_manager, frame.f_locals, None, entry.backend)
    except Exception:  # a guard may read an attribute that is gone
        return ""
    if BEFORE_2_13:  # a float that was an input of the graph is spelled like any other
        reason = re.sub(r"___as_tensor\((.+?)\)\.item\(\)", r"\1", reason)
    return re.split(r"\n|\s+#\s|\s*\(HINT", reason.removeprefix("None: "))[0].strip()


def changed_number(guard: str, frame: Frame) -> tuple[str, float, float] | None:
    """If the condition is that a variable of the frame equals a number: that variable, the number, and its value."""
    try:
        condition = ast.parse(guard, mode="eval").body
        if not (isinstance(condition, ast.Compare) and isinstance(condition.ops[0], ast.Eq)):
            return None
        before = ast.literal_eval(condition.comparators[0])
    except (SyntaxError, ValueError):  # the conditions on tensors are no Python
        return None
    if any(isinstance(part, ast.Call) for part in ast.walk(condition.left)):  # a length or a size
        return None
    after = guarded_value(expression := ast.unparse(condition.left), frame)
    return (expression, before, after) if type(after) in (int, float) else None


def guarded_value(expression: str, frame: Frame) -> Any:
    """What one of Dynamo's expressions stands for in the frame, or `...` if that is gone."""
    try:
        return eval(expression, {"G": frame.f_globals}, dict(frame.f_locals))
    except Exception:  # it may run any attribute's code
        return ...


def called_modules(node: torch.fx.Node) -> Iterator[tuple[int, str]]:
    """The id of each module whose call was traced into, outermost first, and the local variable that led to it."""
    for key, (expression, _) in node.meta.get("nn_module_stack", {}).items():
        identity, variable = re.match(r"\d+", key), re.search(r"L\['(\w+)'\]", expression)
        if identity:
            yield int(identity[0]), variable[1] if variable else ""


def written_inputs(graph: torch.fx.GraphModule) -> list[int]:
    """The places of the inputs that the graph may change. A norm's running statistics change unseen by autograd."""

    def may_be_statistics(node: torch.fx.Node) -> bool:
        names = (getattr(user.target, "__name__", "") for user in node.users)
        return any("batch_norm" in name or "instance_norm" in name for name in names)

    inputs = [node for node in graph.graph.nodes if node.op == "placeholder"]
    is_vector = [getattr(node.meta["example_value"], "ndim", 0) == 1 for node in inputs]
    return [at for at, node in enumerate(inputs) if is_written(node) or (is_vector[at] and may_be_statistics(node))]
