"""Long loops, such as that over a recurrent cell's time steps, are not unrolled. Their body is traced by itself."""

from types import CodeType
from typing import Any

from torch._dynamo.variables import TensorVariable
from torch._dynamo.variables.lists import ListIteratorVariable, RangeIteratorVariable, TupleIteratorVariable

from ortlab._base.torch_internals.modules import TORCH_FOLDER

from .registry import break_at, patch

MAX_UNROLLED = 128  # turns of a loop that uses the same weights again and again


@patch("symbolic_convert.InstructionTranslatorBase.update_block_stack")
def _at_long_loop(plain: Any, self: Any, instruction: Any) -> Any:
    """Unrolled, it would take minutes to trace. A loop that keeps meeting new weights is a stack of layers."""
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
