"""The result of a call that only looked something up, as a configuration's `__getattribute__` does at length."""

import operator
from dataclasses import dataclass
from typing import Any

from torch._dynamo.variables import ConstantVariable, UserDefinedObjectVariable

from .arguments import Arguments


@dataclass(frozen=True, slots=True)
class Answer:
    """Serves calls with the very same arguments, whose guards are in place already."""

    modules: list[Any]
    names: set[str]  # as in a stencil
    result: Any

    @classmethod
    def of(cls, arguments: Arguments, names: set[str], result: Any) -> "Answer | None":
        is_lasting = type(result) is ConstantVariable or result.source
        is_passing = arguments.values or any(type(each) is UserDefinedObjectVariable for each in arguments.containers)
        return cls(arguments.modules, names, result) if is_lasting and not is_passing else None

    def stamp(self, tx: Any, arguments: Arguments, stamper: Any) -> Any:
        return self.result if all(map(operator.is_, self.modules, arguments.modules)) else None
