"""Where ortlab's tracing differs from torch.compile's. The patches hold during one conversion, under Dynamo's lock."""

import contextlib
import functools
import re
from collections.abc import Callable, Iterator
from typing import Any, NoReturn
from unittest.mock import patch

import torch
from torch._dynamo import convert_frame, exc
from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.output_graph import OutputGraph, SubgraphTracer
from torch._dynamo.side_effects import SideEffects
from torch._dynamo.source import AttrSource, GlobalSource
from torch._dynamo.symbolic_convert import InliningInstructionTranslator, InstructionTranslator
from torch._dynamo.utils import CleanupHook
from torch._dynamo.variables import ConstantVariable, ConstDictVariable, builder, nn_module
from torch._dynamo.variables.ctx_manager import DualLevelContextManager
from torch._dynamo.variables.functions import UserFunctionVariable, WrapperUserFunctionVariable
from torch._dynamo.variables.higher_order_ops import TorchHigherOrderOperatorVariable
from torch._dynamo.variables.misc import AutogradFunctionVariable, LoggingLoggerVariable
from torch._dynamo.variables.nn_module import UnspecializedNNModuleVariable
from torch._dynamo.variables.tensor import TensorVariable
from torch._dynamo.variables.torch import TorchInGraphFunctionVariable

from .modules import TORCH_FOLDER, is_opaque

CallSite = tuple[str, int, str, str]  # the caller's file and line, the callee's file and name
_GLOBAL_HOOKS = [f"_global_{phase}_{kind}" for phase in ("forward", "backward") for kind in ("hooks", "pre_hooks")]
_LOG_METHOD = re.compile(r"(debug|info|warning|error|critical)(_once|_advice)?")
_FAILS_BY_VALUE = re.compile(r"(linalg_)?(cholesky|inv|inverse|solve|lstsq|svd|eig|eigh|eigvalsh|pinv|multinomial)")


def _break_at(what: str) -> NoReturn:
    raise exc.Unsupported(what, what)


def _translators(innermost: Any) -> Iterator[Any]:
    """One for each Python frame that is being traced, innermost first."""
    while innermost is not None:
        yield innermost
        innermost = getattr(innermost, "parent", None)


def _break_at_function(plain: Any, *args: Any, **kwargs: Any) -> NoReturn:
    _break_at("a custom autograd Function")


def _break_at_apply(plain: Any, self: Any, tx: Any, name: str, *args: Any, **kwargs: Any) -> Any:
    """Also for a Function marked `allow_in_graph`."""
    return _break_at_function(plain) if name == "apply" else plain(self, tx, name, *args, **kwargs)


def _break_at_hook(plain: Any, *args: Any, **kwargs: Any) -> NoReturn:
    _break_at("a tensor hook")


def _break_at_lazy_module(plain: Any, *args: Any, **kwargs: Any) -> NoReturn:
    """Dynamo would create the weights while tracing, and then turn the random generator back."""
    _break_at("a lazy module")


def _break_at_higher_order(plain: Any, *args: Any, **kwargs: Any) -> NoReturn:
    _break_at("a transform or higher-order operator")


def _break_at_cached_tensors(plain: Any, self: Any, tx: Any, *args: Any, **kwargs: Any) -> Any:
    """Dynamo ignores `functools.lru_cache`, which would redraw a cached random tensor on every call."""
    nodes = len(tx.output.graph.nodes)
    result = plain(self, tx, *args, **kwargs)
    if hasattr(self.wrapper_obj, "cache_info") and len(tx.output.graph.nodes) > nodes:
        _break_at("a cached function")
    return result


def _defer_logging(plain: Any, self: Any, tx: Any, name: str, args: Any, kwargs: Any) -> Any:
    """A fixed message is logged when the graph has run. A break here would cost a trace for each enclosing frame."""
    if not _LOG_METHOD.fullmatch(name) or kwargs or not all(arg.is_python_constant() for arg in args):
        return plain(self, tx, name, args, kwargs)
    emit = functools.partial(getattr(self.value, name), *(arg.as_python_constant() for arg in args))
    tx.output.root_tx.debug_locals.append((GlobalSource(tx.output.install_global("__deferred_log", emit)), []))
    return ConstantVariable.create(None)


def _guard_forward(plain: Any, self: Any, tx: Any, *args: Any, **kwargs: Any) -> Any:
    """Dynamo assumes that a class keeps its forward. In a notebook it is reassigned and reloaded."""
    owner = next(base for base in type(self.value).__mro__ if "forward" in vars(base))
    if self.source and hasattr(vars(owner)["forward"], "__code__"):
        install_guard(self.get_source_by_walking_mro(tx, "forward").make_guard(GuardBuilder.CLOSURE_MATCH))
    return plain(self, tx, *args, **kwargs)


def _guard_global_hooks(plain: Any, self: Any, tx: Any, *args: Any, **kwargs: Any) -> Any:
    """Dynamo would not notice the first one."""
    for name in _GLOBAL_HOOKS:
        install_guard(AttrSource(tx.nn_modules_globals_vt.source, name).make_guard(GuardBuilder.SEQUENCE_LENGTH))
    return plain(self, tx, *args, **kwargs)


def _guard_keys(plain: Any, self: Any, variable: Any) -> Any:
    """Dynamo replays a `pop` by refilling the dict with the keys that it saw, and would lose any others."""
    if isinstance(variable, ConstDictVariable):
        variable.install_dict_keys_match_guard()
    return plain(self, variable)


def _follow_eager_encoder(plain: Any, self: Any, tx: Any, *args: Any, **kwargs: Any) -> Any:
    """In inference nn.TransformerEncoder gives zeros at padded positions, but not if it hears that it is traced."""
    if self.value is torch.compiler.is_compiling and _is_encoder(tx):
        return ConstantVariable.create(False)
    return plain(self, tx, *args, **kwargs)


def _unfuse_attention(plain: Any, self: Any, tx: Any, *args: Any, **kwargs: Any) -> Any:
    """In inference a whole torch.nn transformer layer would be one operator, which only PyTorch has."""
    if self.fn is torch.backends.mha.get_fastpath_enabled and not _is_encoder(tx):
        return ConstantVariable.create(False)
    return plain(self, tx, *args, **kwargs)


def _clean_up_if_there(plain: Any, scope: dict[str, Any], name: str, value: Any) -> Callable[[], None]:
    """Dynamo would print an error on deleting one of its globals that `%reset` has deleted already."""
    hook = plain(scope, name, value)
    return lambda: hook() if name in scope else None


def _is_encoder(tx: Any) -> bool:
    return tx.f_code.co_qualname.startswith("TransformerEncoder.") and tx.f_code.co_filename.startswith(TORCH_FOLDER)


def _locate_node(plain: Any, self: Any, *args: Any, **kwargs: Any) -> torch.fx.Node:
    node = plain(self, *args, **kwargs)
    translators = list(_translators(self.output_graph.current_tx))
    user = next((tx for tx in translators if not tx.f_code.co_filename.startswith(TORCH_FOLDER)), translators[0])
    node.meta["source"] = user.f_code.co_filename, user.lineno
    node.meta["stack_trace"] = ""  # or Dynamo formats a traceback for every node
    fails_by_value = _FAILS_BY_VALUE.fullmatch(str(getattr(node.target, "__name__", node.target)))
    if fails_by_value and any(tx.current_instruction.exn_tab_entry for tx in translators):
        _break_at("an operator whose failure may be caught")  # a graph runs outside the user's `try`
    return node


@contextlib.contextmanager
def patched(on_break: Callable[[Any], None], is_doomed: Callable[[CallSite], bool]) -> Iterator[None]:
    """`on_break` is given Dynamo's reason for each graph break. Calls that `is_doomed` picks are not traced into."""

    def check_inlineable(plain: Any, function: Any) -> Any:
        code, caller = function.get_code(), InstructionTranslator.current_tx().output.current_tx
        if is_opaque(code):
            _break_at_higher_order(plain)
        if caller is caller.output.root_tx and is_doomed(
            (caller.f_code.co_filename, caller.lineno, code.co_filename, code.co_name)
        ):
            _break_at("a call that holds a graph break")
        return plain(function)

    def report_break(plain: Any, self: Any, tx: Any, reason: Any, *args: Any, **kwargs: Any) -> Any:
        if reason.graph_break:
            on_break(reason)
        return plain(self, tx, reason, *args, **kwargs)

    replacements: list[tuple[object, str, Callable[..., Any]]] = [
        (AutogradFunctionVariable, "call_apply", _break_at_function),
        (AutogradFunctionVariable, "call_method", _break_at_apply),
        (TorchHigherOrderOperatorVariable, "make", _break_at_higher_order),
        (InliningInstructionTranslator, "check_inlineable", check_inlineable),
        (DualLevelContextManager, "enter", _break_at_higher_order),
        (TensorVariable, "_method_register_hook", _break_at_hook),
        (WrapperUserFunctionVariable, "call_function", _break_at_cached_tensors),
        (LoggingLoggerVariable, "call_method", _defer_logging),
        (UnspecializedNNModuleVariable, "call_function", _guard_forward),
        (UnspecializedNNModuleVariable, "call_function", _guard_global_hooks),
        (SideEffects, "mutation", _guard_keys),
        (TorchInGraphFunctionVariable, "call_function", _follow_eager_encoder),
        (UserFunctionVariable, "call_function", _unfuse_attention),
        (SubgraphTracer, "create_node", _locate_node),
        (OutputGraph, "compile_subgraph", report_break),
        (CleanupHook, "create", _clean_up_if_there),
        (nn_module, "initialize_lazy_module", _break_at_lazy_module),
        (builder, "is_utils_checkpoint", lambda plain, value: False),  # then it is a graph break
        (convert_frame, "get_and_maybe_log_recompilation_reasons", lambda plain, *args, **kwargs: []),
    ]
    with contextlib.ExitStack() as stack:
        for owner, name, replacement in replacements:
            stack.enter_context(patch.object(owner, name, _around(getattr(owner, name), replacement)))
        yield


def _around(plain: Callable[..., Any], replacement: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *args, **kwargs: replacement(plain, *args, **kwargs)  # unlike a partial, this binds as a method
