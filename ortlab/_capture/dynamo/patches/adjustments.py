"""What Dynamo traces differently for ortlab: side effects, transformer models, and the source of a node."""

import contextlib
import functools
import re
import sys
from collections.abc import Callable
from types import BuiltinMethodType, ModuleType
from typing import Any

import sympy
import torch
from torch._dynamo.guards import GuardBuilder
from torch._dynamo.source import AttrSource, CallFunctionNoArgsSource, GlobalSource
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._dynamo.variables import ConstantVariable, SkipFunctionVariable, UserDefinedObjectVariable, VariableTracker
from torch._dynamo.variables.base import AttributeMutationNew, ValueMutationNew

from ortlab._base import interrupts
from ortlab._base.folders import TORCH_FOLDER
from ortlab._base.torch_internals.fake_results import with_real_strides

from .shared import (
    OWN_BREAK,
    Assumption,
    Refused,
    add_guard,
    is_library,
    patch_state,
    translators,
    users_frame,
    value_of,
)

_SETTERS = ("__setattr__", "__strict_setattr__")
_CONTEXT_VAR = "CompileableContextVar"  # transformers and its kernels each have such a class
_LOG_METHOD = re.compile(r"(debug|info|warning|error|critical)(_once|_advice)?")


def defer_logging(plain: Any, self: Any, tx: Any, name: str, args: Any, kwargs: Any) -> Any:
    if not _LOG_METHOD.fullmatch(name) or kwargs or not all(arg.is_python_constant() for arg in args):
        return plain(self, tx, name, args, kwargs)
    emit = functools.partial(getattr(self.value, name), *(arg.as_python_constant() for arg in args))
    tx.output.root_tx.debug_locals.append((GlobalSource(tx.output.install_global("__deferred_log", emit)), []))
    return ConstantVariable.create(None)


def follow_eager_path(plain: Any, self: Any, tx: Any, *args: Any, **kwargs: Any) -> Any:
    is_question = getattr(self.value, "__name__", "") in ("is_compiling", "is_dynamo_compiling")
    if is_question and (_is_encoder(tx) or not is_library(tx.f_globals.get("__name__", ""))):
        return ConstantVariable.create(False)
    return plain(self, tx, *args, **kwargs)


def unfuse_attention(plain: Any, self: Any, tx: Any, *args: Any, **kwargs: Any) -> Any:
    if self.fn is torch.backends.mha.get_fastpath_enabled and not _is_encoder(tx):
        return ConstantVariable.create(False)
    return plain(self, tx, *args, **kwargs)


def settle_problem_type(plain: Any, self: Any, variable: Any, name: str, value: Any, *args: Any, **kwargs: Any) -> Any:
    config, tx = getattr(variable, "value", None), self.output_graph_weakref().current_tx
    if name == "problem_type" and variable.source and value.is_python_constant():
        callers = (each for each in translators(tx) if each.f_code.co_name not in _SETTERS)
        is_library = (
            next(callers).f_globals.get("__name__", "").startswith(("transformers.models.", "transformers.loss."))
        )
        if is_library and vars(config).get(name, ...) is None:
            # On the graph, which Dynamo drops when it starts again after a break.
            vars(tx.output).setdefault("ortlab_problem_types", []).append((variable.source, value.as_python_constant()))
    return plain(self, variable, name, value, *args, **kwargs)


def guard_settled_values(plain: Any, self: Any, code: Any, output: Any, *args: Any, **kwargs: Any) -> None:
    with contextlib.ExitStack() as stack:
        for config, problem_type in vars(output).get("ortlab_problem_types", ()):
            attributes = vars(value_of(config, output))
            if attributes.get("problem_type", ...) is None:
                stack.callback(attributes.update, problem_type=None)
                attributes["problem_type"] = problem_type
        plain(self, code, output, *args, **kwargs)


def _is_encoder(tx: Any) -> bool:
    return tx.f_code.co_qualname.startswith("TransformerEncoder.") and tx.f_code.co_filename.startswith(TORCH_FOLDER)


def clean_up_if_there(plain: Any, scope: dict[str, Any], name: str, value: Any) -> Callable[[], None]:
    hook = plain(scope, name, value)
    is_exiting = sys.is_finalizing  # by then, the globals of this module and of Dynamo may be gone
    return lambda: hook() if name in scope and not is_exiting() else None


def locate_node(plain: Any, self: Any, *args: Any, **kwargs: Any) -> torch.fx.Node:
    node = plain(self, *args, **kwargs)
    user = users_frame(self.output_graph.current_tx)
    node.meta.update(source=(user.f_code.co_filename, user.lineno), source_depth=user.inline_depth)
    node.meta["stack_trace"] = ""  # or Dynamo formats a traceback for every node
    return node


def allow_interrupt(plain: Any, *args: Any) -> Any:
    interrupts.raise_if_pending()
    return plain(*args)


def allow_new_method_object(plain: Any, value: Any, source: Any) -> Any:
    if isinstance(value, BuiltinMethodType) and not isinstance(value.__self__, ModuleType | type | None):
        add_guard(source, GuardBuilder.TYPE_MATCH)
        return SkipFunctionVariable(value, source=source)
    return plain(value, source)


def note_side_effects(plain: Any, self: Any, *args: Any, **kwargs: Any) -> Any:
    changed = [each.mutation_type for each in self.side_effects._get_modified_vars()]
    changes_objects = not all(isinstance(each, AttributeMutationNew | ValueMutationNew) for each in changed)
    patch_state().has_side_effects = changes_objects or bool(self.root_tx.debug_locals or self.random_calls)
    return plain(self, *args, **kwargs)


def keep_context_var_in_graph(plain: Any, self: Any, *args: Any, **kwargs: Any) -> Any:
    if any(_is_set_by_trace(each, self) for each in self.side_effects.store_attr_mutations):
        raise Refused(OWN_BREAK + "a graph break while transformers has a context variable set")
    return plain(self, *args, **kwargs)


def read_context_var(plain: Any, self: Any, function: Any, args: Any, *rest: Any, **options: Any) -> Any:
    if function.get_code().co_qualname == f"{_CONTEXT_VAR}.get":
        variable = (*function.self_args(), *args)[0].realize()
        if not _is_set_by_trace(variable, self.output):
            source = CallFunctionNoArgsSource(AttrSource(variable.source, "get"))
            return VariableTracker.build(self, variable.value.get(), source)
    return plain(self, function, args, *rest, **options)


def _is_set_by_trace(variable: Any, output: Any) -> bool:
    if not isinstance(variable, UserDefinedObjectVariable) or type(variable.value).__name__ != _CONTEXT_VAR:
        return False
    value = output.side_effects.store_attr_mutations.get(variable, {}).get("global_var")
    return value is not None and not (value.is_python_constant() and value.as_python_constant() is None)


def hide_tracing_from_other_threads(plain: Any) -> Any:
    return contextlib.nullcontext()


def correct_example(plain: Any, tracer: Any, node: Any, args: Any, kwargs: Any, module: Any) -> Any:
    def call(*operands: Any, **options: Any) -> Any:
        return plain(tracer, node, operands, options, module)

    result = call(*args, **kwargs)
    if type(result) is torch.Tensor and result.is_meta:  # `torch.tensor` passes fake mode by on that device
        return torch.empty(result.shape, dtype=result.dtype, device="meta", requires_grad=result.requires_grad)
    return with_real_strides(result, getattr(node.target, "__name__", str(node.target)), call, args, kwargs)


def note_branch(plain: Any, self: Any, *args: Any, **kwargs: Any) -> Any:
    if not isinstance(self.sym_num, torch.SymBool | torch.SymInt | torch.SymFloat):
        return plain(self, *args, **kwargs)
    node = self.sym_num.node
    asked = node.expr
    guards = len(node.shape_env.guards)
    answer = plain(self, *args, **kwargs)
    formula = (asked if answer else ~asked) if isinstance(answer, bool) else sympy.Eq(asked, answer)
    tx = InstructionTranslator.current_tx().output.current_tx
    user = users_frame(tx)
    line = user.f_code.co_filename, user.lineno
    is_guarded = len(node.shape_env.guards) > guards
    patch_state().on_branch(Assumption(formula, line, tx.f_globals.get("__name__", ""), is_guarded))
    return answer
