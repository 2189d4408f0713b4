"""Dynamo's names and signatures that were different before torch 2.13."""

import re
from typing import Any

from torch._dynamo.guards import GuardBuilder

from . import BEFORE_2_12, BEFORE_2_13

_OBJECT = "variables.user_defined.UserDefinedObjectVariable"

# What is patched in place of a target. With None, the release does that work in another function, which is patched too.
OLDER_TARGETS: dict[str, str | None] = {}
if BEFORE_2_13:
    OLDER_TARGETS |= {
        f"{_OBJECT}.generic_getattr": f"{_OBJECT}.var_getattr",
        "variables.user_defined.OrderedDictVariable.call_method": "variables.dicts.ConstDictVariable.call_method",
    }
if BEFORE_2_12:
    OLDER_TARGETS |= {
        f"{_OBJECT}.resolve_type_attr": None,
        "variables.dicts.SideEffectsProxyDict.__contains__": None,
        "variables.dicts.SideEffectsProxyDict.__iter__": None,
    }


def source_of_member(variable: Any, tx: Any, name: str) -> Any:
    """Where the classes of an object have the name."""
    return variable.get_source_by_walking_mro(name) if BEFORE_2_12 else variable.get_source_by_walking_mro(tx, name)


def check_of_key(key: Any, *, is_present: bool) -> tuple[Any, dict[str, Any]]:
    """The guard that a dict has a key, or lacks it, and that guard's options."""
    if BEFORE_2_12:
        return GuardBuilder.DICT_CONTAINS, {"key": key, "invert": not is_present}
    return GuardBuilder.DICT_CONTAINS if is_present else GuardBuilder.DICT_NOT_CONTAINS, {"key": key}


def with_plain_floats(guard: str) -> str:
    """A guard on a float that was an input of the graph, spelled as one on any other float."""
    return re.sub(r"___as_tensor\((.+?)\)\.item\(\)", r"\1", guard) if BEFORE_2_13 else guard
