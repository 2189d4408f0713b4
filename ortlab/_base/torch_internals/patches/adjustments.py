"""What Dynamo traces differently for ortlab: logging, transformer models, and the source of a node."""

import functools
import re
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch._dynamo.source import GlobalSource
from torch._dynamo.variables import ConstantVariable

from ortlab._base import interrupts
from ortlab._base.torch_internals.modules import TORCH_FOLDER

from .registry import Preset, patch, patch_state, presetting, translators

_SETTERS = ("__setattr__", "__strict_setattr__")
_LOG_METHOD = re.compile(r"(debug|info|warning|error|critical)(_once|_advice)?")


@patch("variables.misc.LoggingLoggerVariable.call_method")
def _defer_logging(plain: Any, self: Any, tx: Any, name: str, args: Any, kwargs: Any) -> Any:
    """A fixed message is logged when the graph has run. A break here would cost a trace for each enclosing frame."""
    if not _LOG_METHOD.fullmatch(name) or kwargs or not all(arg.is_python_constant() for arg in args):
        return plain(self, tx, name, args, kwargs)
    emit = functools.partial(getattr(self.value, name), *(arg.as_python_constant() for arg in args))
    tx.output.root_tx.debug_locals.append((GlobalSource(tx.output.install_global("__deferred_log", emit)), []))
    return ConstantVariable.create(None)


@patch("variables.torch.TorchInGraphFunctionVariable.call_function")
def _follow_eager_encoder(plain: Any, self: Any, tx: Any, *args: Any, **kwargs: Any) -> Any:
    """In inference nn.TransformerEncoder gives zeros at padded positions, but not if it hears that it is traced."""
    if self.value is torch.compiler.is_compiling and _is_encoder(tx):
        return ConstantVariable.create(False)
    return plain(self, tx, *args, **kwargs)


@patch("variables.functions.UserFunctionVariable.call_function")
def _unfuse_attention(plain: Any, self: Any, tx: Any, *args: Any, **kwargs: Any) -> Any:
    """In inference a whole torch.nn transformer layer would be one operator, which only PyTorch has."""
    if self.fn is torch.backends.mha.get_fastpath_enabled and not _is_encoder(tx):
        return ConstantVariable.create(False)
    return plain(self, tx, *args, **kwargs)


@patch("side_effects.SideEffects.store_attr")
def _settle_problem_type(plain: Any, self: Any, variable: Any, name: str, value: Any, *args: Any, **kwargs: Any) -> Any:
    """A classifier of transformers sets this in its first call, and then does what every later call does."""
    config, tx = getattr(variable, "value", None), self.output_graph_weakref().current_tx
    if name == "problem_type" and variable.source and value.is_python_constant():
        callers = (each for each in translators(tx) if each.f_code.co_name not in _SETTERS)
        is_library = (
            next(callers).f_globals.get("__name__", "").startswith(("transformers.models.", "transformers.loss."))
        )
        if is_library and vars(config).get(name, ...) is None:
            patch_state().presets.append(Preset(variable.source, name, value.as_python_constant()))
    return plain(self, variable, name, value, *args, **kwargs)


@patch("guards.CheckFunctionManager.__init__")
def _guard_settled_values(plain: Any, self: Any, code: Any, output: Any, *args: Any, **kwargs: Any) -> None:
    """Guards take their values from the objects. So the trace serves later calls, and this one, which sets them."""
    with presetting(patch_state().presets, output.global_scope, output.local_scope):
        plain(self, code, output, *args, **kwargs)


def _is_encoder(tx: Any) -> bool:
    return tx.f_code.co_qualname.startswith("TransformerEncoder.") and tx.f_code.co_filename.startswith(TORCH_FOLDER)


@patch("utils.CleanupHook.create")
def _clean_up_if_there(plain: Any, scope: dict[str, Any], name: str, value: Any) -> Callable[[], None]:
    """Dynamo would print an error on deleting one of its globals that `%reset` has deleted already."""
    hook = plain(scope, name, value)
    is_exiting = sys.is_finalizing  # by then, the globals of this module and of Dynamo may be gone
    return lambda: hook() if name in scope and not is_exiting() else None


def users_frame(innermost: Any) -> Any:
    """The translator of the innermost frame outside torch."""
    return next((tx for tx in translators(innermost) if not tx.f_code.co_filename.startswith(TORCH_FOLDER)), innermost)


@patch("output_graph.OutputGraph.__init__")
def _forget_earlier_attempt(plain: Any, *args: Any, **kwargs: Any) -> None:
    """Dynamo starts again after it has found a graph break."""
    patch_state().presets.clear()
    plain(*args, **kwargs)


@patch("output_graph.SubgraphTracer.create_node")
def _locate_node(plain: Any, self: Any, *args: Any, **kwargs: Any) -> torch.fx.Node:
    node = plain(self, *args, **kwargs)
    user = users_frame(self.output_graph.current_tx)
    node.meta.update(source=(user.f_code.co_filename, user.lineno), source_depth=user.inline_depth)
    node.meta["stack_trace"] = ""  # or Dynamo formats a traceback for every node
    return node


@patch("symbolic_convert.InstructionTranslatorBase.starts_line", "guards.Guard.create")
def _allow_interrupt(plain: Any, *args: Any) -> Any:
    """Tracing and the making of guards take seconds. These are the points at which they can be given up."""
    interrupts.raise_if_pending()
    return plain(*args)
