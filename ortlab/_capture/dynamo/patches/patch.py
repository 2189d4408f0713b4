"""The form of a patch, and the targets that several patches have."""

from collections.abc import Callable
from typing import Any, NamedTuple

OBJECT = "variables.user_defined.UserDefinedObjectVariable"
CLASS = "variables.user_defined.UserDefinedClassVariable"
MODULE = "variables.nn_module.UnspecializedNNModuleVariable"
FUNCTION = "variables.functions.UserFunctionVariable"
DICT = "variables.dicts.ConstDictVariable"
TRANSLATOR = "symbolic_convert.InstructionTranslatorBase"
WRAP = "variables.builder.VariableBuilder._wrap"
CALL_BUILTIN = "variables.builtin.BuiltinVariable.call_function"  # it caches `call_round` and its like for good
FINISH_GRAPH = "output_graph.OutputGraph.compile_subgraph"
FINISH_GUARDS = "guards.CheckFunctionManager.compile_check_fn"


class Patch(NamedTuple):
    """One way in which our tracing differs from torch.compile's."""

    function: Callable[..., Any]
    targets: tuple[str, ...]  # names below `torch._dynamo`; "name >=2.13" is patched only in those releases of torch
    test: str  # a test that fails without the patch; for one that only saves time, a test that runs it
    replaces: bool


def before(*targets: str, test: str) -> Callable[[Callable[..., None]], Patch]:
    """The function is given the arguments of each call of a target, which then goes ahead."""
    return lambda function: Patch(function, targets, test, replaces=False)


def instead_of(*targets: str, test: str) -> Callable[[Callable[..., Any]], Patch]:
    """The function runs in place of a target, and is given that first, as `plain`."""
    return lambda function: Patch(function, targets, test, replaces=True)
