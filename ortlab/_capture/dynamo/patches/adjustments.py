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
from torch._dynamo.variables.torch_function import can_dispatch_torch_function
from torch.utils._device import _device_constructors

from ortlab._base import interrupts
from ortlab._base.folders import TORCH_FOLDER
from ortlab._base.torch_internals.fake_results import with_real_strides

from .patch import FINISH_GRAPH, FUNCTION, TRANSLATOR, before, instead_of
from .shared import Assumption, Refused, add_guard, is_library, patch_state, translators, users_frame, value_of

_SETTERS = ("__setattr__", "__strict_setattr__")
_CONTEXT_VAR = "CompileableContextVar"  # transformers and its kernels each have such a class
_MAKES_MASK = re.compile(r"create_\w*(causal|bidirectional)\w*_mask")
_MASK_OPTION = re.compile(r"\w+_mask_function|block_sequence_ids|allow_is_\w+_skip")  # which forbid leaving it out
_LOG_METHOD = re.compile(r"(debug|info|warning|error|critical)(_once|_advice)?")


@instead_of("variables.misc.LoggingLoggerVariable.call_method", test="test_a_fixed_log_message_breaks_no_graph")
def defer_logging(plain: Any, self: Any, tx: Any, name: str, args: Any, kwargs: Any) -> Any:
    """A fixed message is logged after the graph. A break would cost a trace for each enclosing frame."""
    if not _LOG_METHOD.fullmatch(name) or kwargs or not all(arg.is_python_constant() for arg in args):
        return plain(self, tx, name, args, kwargs)
    emit = functools.partial(getattr(self.value, name), *(arg.as_python_constant() for arg in args))
    tx.output.root_tx.debug_locals.append((GlobalSource(tx.output.install_global("__deferred_log", emit)), []))
    return ConstantVariable.create(None)


@instead_of(
    "variables.torch.TorchInGraphFunctionVariable.call_function", test="test_inference_of_an_encoder_with_padding"
)
def follow_eager_path(plain: Any, self: Any, tx: Any, *args: Any, **kwargs: Any) -> Any:
    """Code that hears that it is traced may give other results. nn.TransformerEncoder does, at padded positions."""
    is_question = getattr(self.value, "__name__", "") in ("is_compiling", "is_dynamo_compiling")
    if is_question and (_is_encoder(tx) or not is_library(tx.f_globals.get("__name__", ""))):
        return ConstantVariable.create(False)
    return plain(self, tx, *args, **kwargs)


@instead_of(f"{FUNCTION}.call_function", test="test_inference_of_an_encoder_layer")
def unfuse_attention(plain: Any, self: Any, tx: Any, *args: Any, **kwargs: Any) -> Any:
    """In inference a whole transformer layer of torch.nn would be one operator, which only PyTorch has."""
    if self.fn is torch.backends.mha.get_fastpath_enabled and not _is_encoder(tx):
        return ConstantVariable.create(False)
    return plain(self, tx, *args, **kwargs)


@instead_of(
    "variables.torch.TorchInGraphFunctionVariable.torch_function_override_enabled",
    test="test_new_tensors_are_on_the_default_device",
)
def follow_default_device(plain: Any, self: Any, tx: Any, args: Any, kwargs: Any) -> Any:
    """Dynamo hides `torch.tensor`, `arange` and some others from the mode that sets the default device."""
    is_constructor = self.get_function() in _device_constructors()
    return plain(self, tx, args, kwargs) or (is_constructor and can_dispatch_torch_function(tx, (), {}))


@instead_of(f"{FUNCTION}.call_function", test="test_attention_gets_a_mask_only_where_it_does_in_pytorch")
def note_optional_mask(plain: Any, self: Any, tx: Any, args: Any, kwargs: Any) -> Any:
    """Untraced, transformers leaves out a mask that is plain. On a GPU that picks another kernel for attention."""
    code = self.get_code()
    nodes = len(tx.output.graph.nodes)
    mask = plain(self, tx, args, kwargs)
    if code.co_filename.endswith("masking_utils.py") and _MAKES_MASK.fullmatch(code.co_name) and mask.is_tensor():
        given = dict(zip(code.co_varnames, args, strict=False)) | kwargs
        options = (each for name, each in given.items() if _MASK_OPTION.fullmatch(name))
        is_plain = all(each.is_python_constant() and each.as_python_constant() in (None, True) for each in options)
        if is_plain and len(tx.output.graph.nodes) > nodes and mask.as_proxy().node.target == "expand":
            meta = mask.as_proxy().node.meta
            meta.setdefault("is_causal_mask", "causal" in code.co_name)
            meta["is_users"] = not all(is_library(each.f_globals.get("__name__", "")) for each in translators(tx))
    return mask


@before("side_effects.SideEffects.store_attr", test="test_a_classifier_is_traced_once")
def settle_problem_type(self: Any, variable: Any, name: str, value: Any, *args: Any, **kwargs: Any) -> None:
    """A classifier of transformers sets this in its first call, and then does what every later call does."""
    config, tx = getattr(variable, "value", None), self.output_graph_weakref().current_tx
    if name == "problem_type" and variable.source and value.is_python_constant():
        callers = (each for each in translators(tx) if each.f_code.co_name not in _SETTERS)
        module = next(callers).f_globals.get("__name__", "")
        if module.startswith(("transformers.models.", "transformers.loss.")) and vars(config).get(name, ...) is None:
            # On the graph, which Dynamo drops when it starts again after a break.
            vars(tx.output).setdefault("ortlab_problem_types", []).append((variable.source, value.as_python_constant()))


@instead_of("guards.CheckFunctionManager.__init__", test="test_a_classifier_is_traced_once")
def guard_settled_values(plain: Any, self: Any, code: Any, output: Any, *args: Any, **kwargs: Any) -> None:
    """Guards take their values from the objects, which must hold for a moment what the call will set."""
    with contextlib.ExitStack() as stack:
        for config, problem_type in vars(output).get("ortlab_problem_types", ()):
            attributes = vars(value_of(config, output))
            if attributes.get("problem_type", ...) is None:
                stack.callback(attributes.update, problem_type=None)
                attributes["problem_type"] = problem_type
        plain(self, code, output, *args, **kwargs)


def _is_encoder(tx: Any) -> bool:
    return tx.f_code.co_qualname.startswith("TransformerEncoder.") and tx.f_code.co_filename.startswith(TORCH_FOLDER)


@instead_of("utils.CleanupHook.create", test="test_a_reset_notebook_stays_silent")
def clean_up_if_there(plain: Any, scope: dict[str, Any], name: str, value: Any) -> Callable[[], None]:
    """Dynamo would print an error on deleting one of its globals as Python exits or, before 2.14, after %reset."""
    hook = plain(scope, name, value)
    is_exiting = sys.is_finalizing  # by then, the globals of this module and of Dynamo may be gone
    return lambda: hook() if name in scope and not is_exiting() else None


@instead_of("output_graph.SubgraphTracer.create_node", test="test_the_switch_raises_with_the_traceback")
def locate_node(plain: Any, self: Any, *args: Any, **kwargs: Any) -> torch.fx.Node:
    """Each node is shown with the user's line."""
    node = plain(self, *args, **kwargs)
    user = users_frame(self.output_graph.current_tx)
    node.meta.update(source=(user.f_code.co_filename, user.lineno), source_depth=user.inline_depth)
    node.meta["stack_trace"] = ""  # or Dynamo formats a traceback for every node
    return node


@before(f"{TRANSLATOR}.starts_line", "guards.Guard.create", test="test_a_trace_is_given_up_at_once")
def allow_interrupt(*args: Any) -> None:
    """Tracing and the making of guards take seconds, and can safely be given up at these points."""
    interrupts.raise_if_pending()


@instead_of(
    "variables.functions.SkipFunctionVariable.create_with_source <2.13",
    test="test_experts_whose_shapes_change_at_every_step",
)
def allow_new_method_object(plain: Any, value: Any, source: Any) -> Any:
    """A break may come between `output.index_add` and its call, and each call has another such object."""
    if isinstance(value, BuiltinMethodType) and not isinstance(value.__self__, ModuleType | type | None):
        add_guard(source, GuardBuilder.TYPE_MATCH)
        return SkipFunctionVariable(value, source=source)
    return plain(value, source)


@before(FINISH_GRAPH, test="test_a_failing_graph_leaves_what_python_leaves")
def note_side_effects(self: Any, *args: Any, **kwargs: Any) -> None:
    """Side effects follow the graph, so if that fails they must be made up for."""
    changed = [each.mutation_type for each in self.side_effects._get_modified_vars()]
    changes_objects = not all(isinstance(each, AttributeMutationNew | ValueMutationNew) for each in changed)
    patch_state().has_side_effects = changes_objects or bool(self.root_tx.debug_locals or self.random_calls)


@before(FINISH_GRAPH, test="test_threads_get_their_own_hidden_states")
def keep_context_var_in_graph(self: Any, *args: Any, **kwargs: Any) -> None:
    """In a trace, transformers collects hidden states in a global, which no other thread must find set."""
    if any(_is_set_by_trace(each, self) for each in self.side_effects.store_attr_mutations):
        raise Refused("a graph break while transformers has a context variable set")


@instead_of(f"{TRANSLATOR}.inline_user_function_return", test="test_threads_get_their_own_hidden_states")
def read_context_var(plain: Any, self: Any, function: Any, args: Any, *rest: Any, **options: Any) -> Any:
    """Outside a trace it collects them in a ContextVar, at which every block would break its graph."""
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


@instead_of(
    "convert_frame.torch.compiler._compile_session_context >=2.13", test="test_other_threads_are_heard_during_a_trace"
)
def hide_tracing_from_other_threads(plain: Any) -> Any:
    """is_compiling() would be true in every thread, where libraries would then give up their locks."""
    return contextlib.nullcontext()


@instead_of("utils.run_node", test="test_what_follows_a_batch_norm_sees_its_real_strides")
def correct_example(plain: Any, tracer: Any, node: Any, args: Any, kwargs: Any, module: Any) -> Any:
    """Fake tensors have other strides than some kernels give, and the operators that follow rely on them."""

    def call(*operands: Any, **options: Any) -> Any:
        return plain(tracer, node, operands, options, module)

    result = call(*args, **kwargs)
    if type(result) is torch.Tensor and result.is_meta:  # `torch.tensor` passes fake mode by on that device
        return torch.empty(result.shape, dtype=result.dtype, device="meta", requires_grad=result.requires_grad)
    return with_real_strides(result, getattr(node.target, "__name__", str(node.target)), call, args, kwargs)


@instead_of(
    "variables.tensor.SymNodeVariable.evaluate_expr",
    test="test_a_branch_on_sizes_is_announced_and_the_file_refuses_its_other_side",
)
def note_branch(plain: Any, self: Any, *args: Any, **kwargs: Any) -> Any:
    """An export must know of a branch such as `size == 1`, which Dynamo decides without a guard."""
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
