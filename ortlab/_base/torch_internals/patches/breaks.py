"""Graph breaks of ortlab's own: where capture steps in, and where Dynamo's trace would not do what Python does."""

from collections import deque
from types import GeneratorType
from typing import Any, NoReturn

import torch
from torch._dynamo import exc
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._dynamo.variables import UserDefinedClassVariable

from ortlab._base.torch_internals.modules import is_opaque
from ortlab._base.torch_internals.tracing import storage_id

from .handlers import is_failure_caught
from .registry import OWN_BREAK, break_at, patch, patch_state


class Refused(exc.TorchDynamoException):
    """The frame cannot be traced at all, not even up to a break."""


@patch("output_graph.OutputGraph.compile_subgraph")
def _report_break(plain: Any, self: Any, tx: Any, reason: Any, *args: Any, **kwargs: Any) -> Any:
    if reason.graph_break:
        patch_state().on_break(reason)
    return plain(self, tx, reason, *args, **kwargs)


@patch("symbolic_convert.InliningInstructionTranslator.check_inlineable")
def _at_opaque_or_breaking_call(plain: Any, function: Any) -> Any:
    code, caller = function.get_code(), InstructionTranslator.current_tx().output.current_tx
    if is_opaque(code):
        _at_higher_order(plain)
    site = caller.f_code.co_filename, caller.lineno, code.co_filename, code.co_name
    if caller is caller.output.root_tx and patch_state().would_break(site):
        break_at("a call that holds a graph break")
    return plain(function)


@patch("variables.misc.AutogradFunctionVariable.call_apply")
def _at_function(plain: Any, *args: Any, **kwargs: Any) -> NoReturn:
    break_at("a custom autograd Function")


@patch("variables.misc.AutogradFunctionVariable.call_method")
def _at_apply(plain: Any, self: Any, tx: Any, name: str, *args: Any, **kwargs: Any) -> Any:
    """Also for a Function marked `allow_in_graph`."""
    return _at_function(plain) if name == "apply" else plain(self, tx, name, *args, **kwargs)


@patch("variables.builder.is_utils_checkpoint")
def _at_checkpoint(plain: Any, value: Any) -> bool:
    return False  # then Dynamo meets a function that it must not trace


@patch("variables.tensor.TensorVariable._method_register_hook")
def _at_hook(plain: Any, *args: Any, **kwargs: Any) -> NoReturn:
    break_at("a tensor hook")


@patch("variables.nn_module.initialize_lazy_module")
def _at_lazy_module(plain: Any, *args: Any, **kwargs: Any) -> NoReturn:
    """Dynamo would create the weights while tracing, and then turn the random generator back."""
    break_at("a lazy module")


@patch(
    "variables.higher_order_ops.TorchHigherOrderOperatorVariable.make",
    "variables.ctx_manager.DualLevelContextManager.enter",
)
def _at_higher_order(plain: Any, *args: Any, **kwargs: Any) -> NoReturn:
    break_at("a transform or higher-order operator")


@patch("variables.ctx_manager.InferenceModeVariable.enter")
def _at_inference_mode(plain: Any, *args: Any, **kwargs: Any) -> NoReturn:
    """A graph that fails would leave it on, and only the object that entered it can leave it."""
    break_at("inference mode")


@patch("variables.functions.WrapperUserFunctionVariable.call_function")
def _at_cached_tensors(plain: Any, self: Any, tx: Any, *args: Any, **kwargs: Any) -> Any:
    """Dynamo ignores `functools.lru_cache`, which would redraw a cached random tensor on every call."""
    nodes = len(tx.output.graph.nodes)
    result = plain(self, tx, *args, **kwargs)
    if hasattr(self.wrapper_obj, "cache_info") and len(tx.output.graph.nodes) > nodes:
        break_at("a cached function")
    return result


@patch("variables.misc.RandomVariable.call_method", "variables.misc.RandomClassVariable.call_function")
def _at_random_generator(plain: Any, *args: Any, **kwargs: Any) -> NoReturn:
    """Dynamo would repeat the draws of the traced call for ever."""
    break_at("a random.Random")


@patch("variables.builtin.BuiltinVariable.call_round")
def _at_rounded_size(plain: Any, self: Any, tx: Any, number: Any, *args: Any, **kwargs: Any) -> Any:
    """A symbolic int ignores the digits."""
    if (args or kwargs) and not number.is_python_constant() and not number.is_tensor():
        break_at("the rounding of a changing number to some digits")
    return plain(self, tx, number, *args, **kwargs)


@patch("variables.user_defined.OrderedDictVariable.call_method")
def _at_reordering(plain: Any, self: Any, tx: Any, name: str, *args: Any, **kwargs: Any) -> Any:
    if name == "move_to_end" and self.source:
        break_at("a change to the order of an OrderedDict")
    return plain(self, tx, name, *args, **kwargs)


@patch("side_effects.SideEffects.mutation")
def _at_changed_deque(plain: Any, self: Any, variable: Any) -> Any:
    """Dynamo forgets its `maxlen`."""
    if variable.source and variable.python_type() is deque:
        break_at("a change to a deque")
    return plain(self, variable)


@patch("side_effects.SideEffects.store_attr")
def _at_changed_class(plain: Any, self: Any, variable: Any, *args: Any, **kwargs: Any) -> Any:
    """In the trace, instances and subclasses would still see the old value."""
    if isinstance(variable, UserDefinedClassVariable):
        break_at("a change to a class")
    return plain(self, variable, *args, **kwargs)


@patch("variables.builder.VariableBuilder._wrap")
def _leave_generator_to_python(plain: Any, self: Any, value: Any) -> Any:
    """torch 2.15 would run a copy of a generator that has not started, and never advance the real one."""
    return self.wrap_user_defined(value) if type(value) is GeneratorType else plain(self, value)


@patch("variables.functions.LocalGeneratorObjectVariable.reconstruct")
def _refuse_unfinished_generator(plain: Any, self: Any, codegen: Any) -> Any:
    """To hand a generator over to Python, Dynamo would run it to its end."""
    is_finished = getattr(self, "_frame_state_finished", None) or self._is_generator_exhausted  # torch 2.14, and 2.13
    if not is_finished():
        raise Refused(OWN_BREAK + "a generator that outlives the graph")
    return plain(self, codegen)


@patch("output_graph.SubgraphTracer.create_proxy")
def _at_operator(plain: Any, self: Any, kind: str, target: Any, args: Any, *rest: Any, **kwargs: Any) -> Any:
    if kind != "placeholder":
        if is_failure_caught(self.output_graph.current_tx):
            break_at("an operator whose failure may be caught")  # a graph runs outside the user's `try`
        if target is torch.Tensor.set_ or "shallow_copy_data_" in getattr(target, "__name__", ""):  # `.data = ...`
            break_at("a write through .data")
    return plain(self, kind, target, args, *rest, **kwargs)


@patch("utils.run_node")
def _at_write_through_data(plain: Any, output: Any, node: Any, args: Any, kwargs: Any, *rest: Any) -> Any:
    """Autograd must not hear of such a write, and backward must see its result. Within a graph, neither would hold."""
    operands = [each for each in node.all_input_nodes if each.meta.get("is_data")]
    versions = [each.meta["example_value"]._version for each in operands]
    result = plain(output, node, args, kwargs, *rest)
    if versions != [each.meta["example_value"]._version for each in operands]:
        break_at("a write through .data")
    if isinstance(result, torch.Tensor):
        is_view = any(storage_id(result) == storage_id(each.meta["example_value"]) for each in operands)
        node.meta["is_data"] = is_view or node.target is torch._C._autograd._get_data_attr  # type: ignore[attr-defined]
    return result
