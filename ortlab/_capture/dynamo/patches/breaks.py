"""Graph breaks of ortlab's own: where capture steps in, and where Dynamo's trace would not do what Python does."""

import contextlib
import inspect
from types import GeneratorType
from typing import Any, NoReturn

import torch
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._dynamo.utils import check_constant_args
from torch._dynamo.variables import TensorVariable, UserDefinedClassVariable
from torch._dynamo.variables.lists import ListIteratorVariable, RangeIteratorVariable, TupleIteratorVariable

from ortlab._base.folders import TORCH_FOLDER
from ortlab._base.torch_internals.modules import is_opaque
from ortlab._base.torch_internals.tracing import storage_id

from .patch import CALL_BUILTIN, DICT, FINISH_GRAPH, MODULE, OBJECT, TRANSLATOR, WRAP, before, instead_of
from .shared import Refused, break_at, is_library, patch_state, translators

MAX_UNROLLED = 128  # turns of a loop that uses the same weights again and again
_TRANSFORM = "a transform or higher-order operator"
_CHECKPOINTING_HOOK = "make_inputs_require_grads"  # transformers adds one whenever checkpointing is switched on

# No tensor operator fails with one of these once its trace has succeeded.
_PYTHON_ERRORS = {
    *("AssertionError", "AttributeError", "KeyError", "NameError", "TypeError", "UnboundLocalError"),
    *("ImportError", "ModuleNotFoundError", "OSError", "FileNotFoundError"),
    *("GeneratorExit", "KeyboardInterrupt", "StopIteration"),
}


@before(FINISH_GRAPH, test="test_an_operator_has_its_line_and_reason")
def report_break(self: Any, tx: Any, reason: Any, *args: Any, **kwargs: Any) -> None:
    """The report names each graph break, and a loop that holds one is split."""
    if reason.graph_break:
        patch_state().on_break(reason)


@instead_of("symbolic_convert.InliningInstructionTranslator.check_inlineable", test="test_a_break_is_named")
def at_opaque_or_breaking_call(plain: Any, function: Any) -> Any:
    """A transform must see PyTorch's own operators, and a known break need not be found again by each caller."""
    code, caller = function.get_code(), InstructionTranslator.current_tx().output.current_tx
    if is_opaque(code):
        break_at(_TRANSFORM)
    site = caller.f_code.co_filename, caller.lineno, code.co_filename, code.co_name
    if caller is caller.output.root_tx and patch_state().would_break(site):
        break_at("a call that holds a graph break")
    return plain(function)


@before("variables.misc.AutogradFunctionVariable.call_method", test="test_a_function_that_is_allowed_in_graphs")
def at_apply(self: Any, tx: Any, name: str, *args: Any, **kwargs: Any) -> None:
    """A custom Function runs its own Python, as a PythonOp, also if it is marked allow_in_graph."""
    if name == "apply":
        break_at("a custom autograd Function")


@instead_of("variables.builder.is_utils_checkpoint", test="test_a_refusal_names_the_module_the_line_and_a_way_out")
def at_checkpoint(plain: Any, value: Any) -> bool:
    """PyTorch's own checkpoint runs, and the layers within it are captured."""
    return False  # then Dynamo meets a function that it must not trace


@before("variables.tensor.TensorVariable._method_register_hook", test="test_a_break_is_named")
def at_hook(*args: Any, **kwargs: Any) -> NoReturn:
    """A tensor's hook is Python that backward must run."""
    break_at("a tensor hook")


@before(f"{MODULE}.call_function", test="test_hooks_that_pile_up_cause_one_trace")
def at_piled_up_hooks(self: Any, *args: Any, **kwargs: Any) -> None:
    """Each gradient_checkpointing_enable() adds a hook, and DPOTrainer calls that in every step."""
    codes = [hook.__code__ for hook in getattr(self.value, "_forward_hooks", {}).values() if inspect.isfunction(hook)]
    if len(set(codes)) < len(codes) or any(code.co_name == _CHECKPOINTING_HOOK for code in codes):
        break_at("a module that is given the same hook again and again")


@before("variables.nn_module.initialize_lazy_module", test="test_lazy_layers_draw_the_same_weights")
def at_lazy_module(*args: Any, **kwargs: Any) -> NoReturn:
    """Dynamo would create the weights while tracing, and then turn the random generator back."""
    break_at("a lazy module")


@before(
    "variables.higher_order_ops.TorchHigherOrderOperatorVariable.make",
    "variables.ctx_manager.DualLevelContextManager.enter",
    test="test_filling",
)
def at_higher_order(*args: Any, **kwargs: Any) -> NoReturn:
    """The engine reads no graph within a graph, and no dual tensor."""
    break_at(_TRANSFORM)


@before("variables.ctx_manager.InferenceModeVariable.enter", test="test_an_error_within_a_mode_leaves_none_on")
def at_inference_mode(*args: Any, **kwargs: Any) -> NoReturn:
    """A graph that fails would leave the mode on, and only the object that entered it can leave it."""
    break_at("inference mode")


@instead_of("variables.functions.WrapperUserFunctionVariable.call_function", test="test_a_cached_tensor_is_drawn_once")
def at_cached_function(plain: Any, self: Any, tx: Any, *args: Any, **kwargs: Any) -> Any:
    """Dynamo ignores lru_cache, and would compute a cached value, such as a random tensor, again in every call."""
    if not hasattr(self.wrapper_obj, "cache_info"):
        return plain(self, tx, *args, **kwargs)
    # These libraries cache only what they would compute again, and call such functions in every block.
    if is_library(self.wrapper_obj.__module__):
        nodes = len(tx.output.graph.nodes)
        result = plain(self, tx, *args, **kwargs)
        if len(tx.output.graph.nodes) == nodes:
            return result
    return break_at("a cached function")


@before(
    "variables.misc.RandomVariable.call_method",
    "variables.misc.RandomClassVariable.call_function",
    test="test_state_that_forward_changes",
)
def at_random_generator(*args: Any, **kwargs: Any) -> NoReturn:
    """Dynamo would repeat the draws of a random.Random for ever."""
    break_at("a random.Random")


@before(CALL_BUILTIN, test="test_python_on_a_changing_size")
def at_rounded_size(self: Any, tx: Any, args: Any, kwargs: Any) -> None:
    """Rounding a symbolic size ignores the digits."""
    operands = [*args, *kwargs.values()] if self.fn is round else []
    if len(operands) > 1 and not any(each.is_tensor() for each in operands) and not check_constant_args(args, kwargs):
        break_at("the rounding of a changing number to some digits")


@before(
    "variables.user_defined.OrderedDictVariable.call_method >=2.13",
    f"{DICT}.call_method <2.13",
    test="test_state_that_forward_changes",
)
def at_reordering(self: Any, tx: Any, name: str, *args: Any, **kwargs: Any) -> None:
    """Dynamo loses an OrderedDict's move_to_end."""
    if name == "move_to_end" and self.source:
        break_at("a change to the order of an OrderedDict")


@before("side_effects.SideEffects.store_attr", test="test_a_class_that_forward_changes")
def at_changed_class(self: Any, variable: Any, *args: Any, **kwargs: Any) -> None:
    """After a change to a class, its instances and subclasses would still see the old value."""
    if isinstance(variable, UserDefinedClassVariable):
        break_at("a change to a class")


@instead_of(f"{WRAP} >=2.15", test="test_a_generator_that_has_not_started")
def leave_generator_to_python(plain: Any, self: Any, value: Any) -> Any:
    """Dynamo would run a copy of a generator that has not started, and never advance the real one."""
    return self.wrap_user_defined(value) if type(value) is GeneratorType else plain(self, value)


@before("variables.functions.LocalGeneratorObjectVariable.reconstruct", test="test_a_generator_that_outlives_a_graph")
def refuse_unfinished_generator(self: Any, codegen: Any) -> None:
    """To hand a generator over to Python, Dynamo would run it to its end."""
    is_finished = getattr(self, "_frame_state_finished", None) or self._is_generator_exhausted  # torch 2.14, and 2.13
    if not is_finished():
        raise Refused("a generator that outlives the graph")


@before("output_graph.SubgraphTracer.create_proxy", test="test_errors_of_operators_reach_the_users_handlers")
def at_operator(self: Any, kind: str, target: Any, args: Any, *rest: Any, **kwargs: Any) -> None:
    """A graph runs outside the user's `try`, and cannot assign to `.data`."""
    if kind != "placeholder":
        if any(map(_may_catch, translators(self.output_graph.current_tx))):
            break_at("an operator whose failure may be caught")
        if target is torch.Tensor.set_ or "shallow_copy_data_" in getattr(target, "__name__", ""):  # `.data = ...`
            break_at("a write through .data")


@before("output_graph.SubgraphTracer.create_proxy", test="test_python_on_a_changing_size")
def at_tensor_of_size(self: Any, kind: str, target: Any, args: Any, *rest: Any, **kwargs: Any) -> None:
    """In a graph a torch.Size is a tuple, which `torch.FloatTensor(x.size())` would take for the tensor's values."""
    if (target is torch.Tensor or isinstance(target, type(torch.FloatTensor))) and args:
        first = args[0].node.meta.get("example_value") if isinstance(args[0], torch.fx.Proxy) else args[0]
        if isinstance(first, torch.Size):
            break_at("a tensor's constructor that is given a torch.Size")


@instead_of("utils.run_node", test="test_state_that_forward_changes")
def at_write_through_data(plain: Any, output: Any, node: Any, args: Any, kwargs: Any, *rest: Any) -> Any:
    """Autograd must not count a write through `.data`, and backward must see its result."""
    operands = [each for each in node.all_input_nodes if each.meta.get("is_data")]
    versions = [each.meta["example_value"]._version for each in operands]
    result = plain(output, node, args, kwargs, *rest)
    if versions != [each.meta["example_value"]._version for each in operands]:
        break_at("a write through .data")
    if isinstance(result, torch.Tensor):
        is_view = any(storage_id(result) == storage_id(each.meta["example_value"]) for each in operands)
        node.meta["is_data"] = is_view or node.target is torch._C._autograd._get_data_attr  # type: ignore[attr-defined]
    return result


@before(f"{OBJECT}.call_method <2.13", test="test_a_later_cell_changes_what_the_model_reads")
def at_subclass_of_constant(self: Any, tx: Any, name: str, *args: Any, **kwargs: Any) -> None:
    """Dynamo would compare a subclass of a string or a number by its identity."""
    if isinstance(self.value, str | bytes | int | float) and name in ("__eq__", "__ne__"):
        break_at("a comparison with a subclass of a string or a number")


@before(f"{TRANSLATOR}.update_block_stack", test="test_only_a_short_loop_is_unrolled")
def at_long_loop(self: Any, instruction: Any) -> None:
    """Unrolled, a long loop over the same weights would take minutes to trace."""
    code = self.f_code
    can_be_split = not code.co_name.startswith("<") and not code.co_filename.startswith(TORCH_FOLDER)
    if "BACKWARD" in instruction.opname and can_be_split:
        nodes, inputs = len(self.output.graph.nodes), len(self.output.input_source_to_var)
        loops = vars(self).setdefault("ortlab_loops", {})
        turns, last_nodes, last_inputs = loops.get(instruction.target, (0, nodes, inputs))
        if inputs > last_inputs:
            turns = 0
        elif nodes > last_nodes:
            turns += 1
        loops[instruction.target] = turns, nodes, inputs
        if turns >= MAX_UNROLLED or (turns >= 2 and self.stack and _turns_left(self.stack[-1]) > MAX_UNROLLED):
            break_at("a long loop")


def _turns_left(iterator: Any) -> int:
    """0 if it is not known, or if layers are still to come."""
    if type(iterator) is RangeIteratorVariable and isinstance(iterator.len, int):
        return iterator.len
    if type(iterator) in (ListIteratorVariable, TupleIteratorVariable):
        return sum(type(each) is TensorVariable for each in iterator.items[iterator.index :])
    return 0


def _may_catch(tx: Any) -> bool:
    """Whether the frame is within a `try` or a `suppress` that would stop a tensor operator's error."""
    entry = tx.current_instruction.exn_tab_entry
    if entry is None or tx.f_code.co_filename.startswith(TORCH_FOLDER):
        return False
    managers = tx.active_generic_context_managers
    if any(isinstance(getattr(each, "cm_obj", None), contextlib.suppress) for each in managers):
        return True
    while entry is not None:
        if _catches_tensor_errors(tx.instructions, tx.indexof[entry.target]):
            return True
        entry = entry.target.exn_tab_entry
    return False


def _catches_tensor_errors(instructions: list[Any], start: int) -> bool:
    """Reads the `except` clauses of the handler at `start`. That of a `with` or a `finally` has none."""
    if instructions[start].opname != "PUSH_EXC_INFO":
        return False
    names: set[str] = set()
    at = start + 1
    while True:
        each = instructions[at]
        if each.opname == "POP_TOP":  # a bare `except`
            return True
        if each.opname in ("LOAD_GLOBAL", "LOAD_ATTR", "LOAD_DEREF", "LOAD_FAST"):
            names.add(each.argval)
        elif each.opname == "CHECK_EXC_MATCH":
            if names - _PYTHON_ERRORS:
                return True
            next_clause = next(jump.target for jump in instructions[at:] if jump.target)
            at = instructions.index(next_clause) - 1
        elif each.opname not in ("BUILD_TUPLE", "EXTENDED_ARG", "NOP"):
            return False
        at += 1
