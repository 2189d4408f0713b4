"""Graph breaks of ortlab's own: where capture steps in, and where Dynamo's trace would not do what Python does."""

import contextlib
import inspect
from types import CodeType, GeneratorType
from typing import Any, NoReturn

import torch
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._dynamo.variables import TensorVariable, UserDefinedClassVariable
from torch._dynamo.variables.lists import ListIteratorVariable, RangeIteratorVariable, TupleIteratorVariable

from ortlab._base.folders import TORCH_FOLDER
from ortlab._base.torch_internals.modules import is_opaque
from ortlab._base.torch_internals.tracing import storage_id

from .shared import OWN_BREAK, Refused, break_at, is_library, patch_state, translators

MAX_UNROLLED = 128  # turns of a loop that uses the same weights again and again
_CHECKPOINTING_HOOK = "make_inputs_require_grads"  # transformers adds one whenever checkpointing is switched on

# No tensor operator fails with one of these once its trace has succeeded.
_PYTHON_ERRORS = {
    *("AssertionError", "AttributeError", "KeyError", "NameError", "TypeError", "UnboundLocalError"),
    *("ImportError", "ModuleNotFoundError", "OSError", "FileNotFoundError"),
    *("GeneratorExit", "KeyboardInterrupt", "StopIteration"),
}


def report_break(plain: Any, self: Any, tx: Any, reason: Any, *args: Any, **kwargs: Any) -> Any:
    if reason.graph_break:
        patch_state().on_break(reason)
    return plain(self, tx, reason, *args, **kwargs)


def at_opaque_or_breaking_call(plain: Any, function: Any) -> Any:
    code, caller = function.get_code(), InstructionTranslator.current_tx().output.current_tx
    if is_opaque(code):
        at_higher_order(plain)
    site = caller.f_code.co_filename, caller.lineno, code.co_filename, code.co_name
    if caller is caller.output.root_tx and patch_state().would_break(site):
        break_at("a call that holds a graph break")
    return plain(function)


def at_apply(plain: Any, self: Any, tx: Any, name: str, *args: Any, **kwargs: Any) -> Any:
    return break_at("a custom autograd Function") if name == "apply" else plain(self, tx, name, *args, **kwargs)


def at_checkpoint(plain: Any, value: Any) -> bool:
    return False  # then Dynamo meets a function that it must not trace


def at_hook(plain: Any, *args: Any, **kwargs: Any) -> NoReturn:
    break_at("a tensor hook")


def at_piled_up_hooks(plain: Any, self: Any, *args: Any, **kwargs: Any) -> Any:
    codes = [hook.__code__ for hook in getattr(self.value, "_forward_hooks", {}).values() if inspect.isfunction(hook)]
    if len(set(codes)) < len(codes) or any(code.co_name == _CHECKPOINTING_HOOK for code in codes):
        break_at("a module that is given the same hook again and again")
    return plain(self, *args, **kwargs)


def at_lazy_module(plain: Any, *args: Any, **kwargs: Any) -> NoReturn:
    break_at("a lazy module")


def at_higher_order(plain: Any, *args: Any, **kwargs: Any) -> NoReturn:
    break_at("a transform or higher-order operator")


def at_inference_mode(plain: Any, *args: Any, **kwargs: Any) -> NoReturn:
    break_at("inference mode")


def at_cached_function(plain: Any, self: Any, tx: Any, *args: Any, **kwargs: Any) -> Any:
    if not hasattr(self.wrapper_obj, "cache_info"):
        return plain(self, tx, *args, **kwargs)
    # These libraries cache only what they would compute again, and call such functions in every block.
    if is_library(self.wrapper_obj.__module__):
        nodes = len(tx.output.graph.nodes)
        result = plain(self, tx, *args, **kwargs)
        if len(tx.output.graph.nodes) == nodes:
            return result
    return break_at("a cached function")


def at_random_generator(plain: Any, *args: Any, **kwargs: Any) -> NoReturn:
    break_at("a random.Random")


def at_rounded_size(plain: Any, self: Any, tx: Any, number: Any, *args: Any, **kwargs: Any) -> Any:
    if (args or kwargs) and not number.is_python_constant() and not number.is_tensor():
        break_at("the rounding of a changing number to some digits")
    return plain(self, tx, number, *args, **kwargs)


def at_reordering(plain: Any, self: Any, tx: Any, name: str, *args: Any, **kwargs: Any) -> Any:
    if name == "move_to_end" and self.source:
        break_at("a change to the order of an OrderedDict")
    return plain(self, tx, name, *args, **kwargs)


def at_changed_class(plain: Any, self: Any, variable: Any, *args: Any, **kwargs: Any) -> Any:
    if isinstance(variable, UserDefinedClassVariable):
        break_at("a change to a class")
    return plain(self, variable, *args, **kwargs)


def leave_generator_to_python(plain: Any, self: Any, value: Any) -> Any:
    return self.wrap_user_defined(value) if type(value) is GeneratorType else plain(self, value)


def refuse_unfinished_generator(plain: Any, self: Any, codegen: Any) -> Any:
    is_finished = getattr(self, "_frame_state_finished", None) or self._is_generator_exhausted  # torch 2.14, and 2.13
    if not is_finished():
        raise Refused(OWN_BREAK + "a generator that outlives the graph")
    return plain(self, codegen)


def at_operator(plain: Any, self: Any, kind: str, target: Any, args: Any, *rest: Any, **kwargs: Any) -> Any:
    if kind != "placeholder":
        if any(map(_may_catch, translators(self.output_graph.current_tx))):
            break_at("an operator whose failure may be caught")  # a graph runs outside the user's `try`
        if target is torch.Tensor.set_ or "shallow_copy_data_" in getattr(target, "__name__", ""):  # `.data = ...`
            break_at("a write through .data")
    return plain(self, kind, target, args, *rest, **kwargs)


def at_write_through_data(plain: Any, output: Any, node: Any, args: Any, kwargs: Any, *rest: Any) -> Any:
    operands = [each for each in node.all_input_nodes if each.meta.get("is_data")]
    versions = [each.meta["example_value"]._version for each in operands]
    result = plain(output, node, args, kwargs, *rest)
    if versions != [each.meta["example_value"]._version for each in operands]:
        break_at("a write through .data")
    if isinstance(result, torch.Tensor):
        is_view = any(storage_id(result) == storage_id(each.meta["example_value"]) for each in operands)
        node.meta["is_data"] = is_view or node.target is torch._C._autograd._get_data_attr  # type: ignore[attr-defined]
    return result


def at_subclass_of_constant(plain: Any, self: Any, tx: Any, name: str, *args: Any, **kwargs: Any) -> Any:
    if isinstance(self.value, str | bytes | int | float) and name in ("__eq__", "__ne__"):
        break_at("a comparison with a subclass of a string or a number")
    return plain(self, tx, name, *args, **kwargs)


def at_long_loop(plain: Any, self: Any, instruction: Any) -> Any:
    if "BACKWARD" in instruction.opname and _can_be_split(self.f_code):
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
    return plain(self, instruction)


def _can_be_split(code: CodeType) -> bool:
    return not code.co_name.startswith("<") and not code.co_filename.startswith(TORCH_FOLDER)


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
    if any(
        isinstance(getattr(each, "cm_obj", None), contextlib.suppress) for each in tx.active_generic_context_managers
    ):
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
