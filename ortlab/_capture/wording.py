"""Puts Dynamo's graph breaks and failed guards into plain words."""

import re
from enum import StrEnum
from types import CodeType

import torch

from ortlab._base.errors import first_line
from ortlab._base.torch_internals.frames import Frame

from .dynamo.conversion import Obstacle, guarded_value
from .dynamo.patches.members import REDEFINED
from .dynamo.patches.shared import OWN_BREAK
from .dynamo.patches.value_guards import SEPARATE_OBJECTS, SHARED_MEMORY
from .sources import source_line
from .splitting import PART_PREFIX


class ObstacleKind(StrEnum):
    """Obstacles that users meet often. Each value completes "tracing stops at ..."."""

    CHECKPOINT = "a checkpoint"
    NESTED_TENSOR = "a nested tensor"
    RECURRENT_LAYER = "a recurrent layer"
    BRANCH = "a branch on a tensor's value"
    VARYING_SHAPE = "a shape that depends on a tensor's values"
    ITEM = "a tensor's value that is read into Python"
    NUMPY = "NumPy"
    PRINT = "a print"
    LOGGING = "logging"
    BACKWARD_HOOK = "a backward hook"
    BACKWARD_PASS = "a backward pass"
    DISABLED = "a function under torch.compiler.disable"
    # At these, ortlab's own patches end a graph.
    CUSTOM_FUNCTION = "a custom autograd Function"
    TENSOR_HOOK = "a tensor hook"


# Patterns in Dynamo's messages, of which the first that is found holds. They only choose words, and steer nothing.
_OBSTACLES = {
    r"checkpoint": ObstacleKind.CHECKPOINT,
    r"nested_tensor": ObstacleKind.NESTED_TENSOR,
    r"RNN|LSTM": ObstacleKind.RECURRENT_LAYER,
    r"[Dd]ata.dependent (branching|jump|assert)|generic_jump": ObstacleKind.BRANCH,
    r"Dynamic shape operator|[Dd]ynamic slicing|dynamic_output_shape": ObstacleKind.VARYING_SHAPE,
    r"item\(\)|tolist|[Dd]ata.dependent|non-Tensor": ObstacleKind.ITEM,
    r"[Nn]um[Pp]y": ObstacleKind.NUMPY,
    r"builtin.*`?print": ObstacleKind.PRINT,
    r"[Ll]ogg(er|ing)": ObstacleKind.LOGGING,
    r"backward hook|[Bb]ackwards? hooks": ObstacleKind.BACKWARD_HOOK,
    r"autograd\.grad|Tensor\.backward": ObstacleKind.BACKWARD_PASS,
    r"compiler\.disable": ObstacleKind.DISABLED,
}
_CHANGED_METHOD = re.compile(r"dict\((type\(.+)\.__dict__\)\['(\w+)'\]\S*\.__code__,")
_ARGUMENTS = {"args": "the number of arguments", "kwargs": "the keyword arguments"}


def place(code: CodeType) -> str:
    name = re.sub(rf"torch_dynamo_resume_in_|_at_\d+|(\.<locals>\.)?{PART_PREFIX}\w+$", "", code.co_qualname)
    return f"{name} ({source_line(code.co_filename, code.co_firstlineno)})"


def bound_note(code: CodeType, traces: int) -> str:
    return (
        f"{place(code)} was traced {traces} times, which is its bound. Where no earlier trace fits, it now runs as "
        "plain Python, and the modules that it calls are traced one by one. The transitions show what kept changing."
    )


def break_reason(obstacle: Obstacle) -> str:
    return f"tracing stops at {obstacle_in_words(obstacle)}"


def untraced_reason(code: CodeType, obstacle: Obstacle, *, is_split: bool) -> str:
    if obstacle.fault:
        return obstacle.message
    where = f" at {source_line(*obstacle.source)}" if obstacle.source else ""
    subject = "the control flow of " if is_split else ""
    return f"{subject}{place(code)} runs as plain Python because of {obstacle_in_words(obstacle)}{where}"


def obstacle_in_words(obstacle: Obstacle) -> str:
    message = re.sub(r"(?m)^\s*(Hint|For more details).*$", "", obstacle.message.split("from user code:")[0])
    if own := re.search(f"{OWN_BREAK}(.+)", message):
        return own[1]
    for pattern, words in _OBSTACLES.items():
        if re.search(pattern, message):
            return words
    headline = first_line(message).rstrip(".")[:100]
    return f"Python that cannot be traced ({headline})"


def describe_change(guard: str, frame: Frame, owner: str, *, model_changed_mode: bool) -> str:
    """A failed guard, as Dynamo spells it, in the user's words. `owner` is the path of the frame's `self`."""
    if match := re.match(
        r"tensor '(.+?)' (.+?) mismatch(?: at index (\d+))?\. expected (.+?)(?:, actual (.+))?$", guard
    ):
        expression, aspect, index, before, after = match.groups()
        if aspect == "requires_grad":
            needs = "now needs" if guarded_value(f"{expression}.requires_grad", frame) else "no longer needs"
            return f"{_spell(expression, owner)} {needs} gradients"
        return _tensor_change(_spell(expression, owner), aspect, index, before, after)
    if guard.endswith(REDEFINED):
        return guard
    if guard.startswith(SEPARATE_OBJECTS):
        return "two objects that were separate are now one"
    if guard == SHARED_MEMORY:
        return "other inputs share their memory, and the model writes to one"
    if match := _CHANGED_METHOD.search(guard):
        return _redefinition(match, frame)
    if guard.startswith("GLOBAL_STATE"):
        return _global_change(guard)
    if "_hooks" in guard:
        holder = re.search(r"[\w\[\]'.]*(?=\._\w*hooks)", guard)
        module = _spell(holder[0] if holder else "", owner)
        return "global module hooks changed" if "_global_" in guard else f"the hooks of {module} changed"
    if match := re.match(r"(?:___check_obj_id\()?(\S+)\.training\b", guard):
        mode = "train" if guarded_value(f"{match[1]}.training", frame) else "eval"
        return f"{'the model' if model_changed_mode else _spell(match[1], owner)} switched to {mode} mode"
    if match := re.match(r"([^\s(]+) (?:==|is) (.+)$", guard):
        value = guarded_value(match[1], frame)
        if value is None or isinstance(value, bool | int | float | str):
            return f"{_spell(match[1], owner)} changed from {match[2][:40]} to {repr(value)[:40]}"
        return f"{_spell(match[1], owner)} changed from {match[2][:40]} to a {type(value).__name__}"
    if match := re.search(r"([\w\[\]'.]+)\.(size|stride)\(\)\[(\d+)\]", guard):
        return f"the {match[2]} of {_spell(match[1], owner)} in dimension {match[3]} left the traced range"
    if match := re.match(r"len\((.+?)\) [=!]= \d+|not (\S+)$|KeyError on (.+)\[", guard):
        name = _spell(next(filter(None, match.groups())), owner)
        return f"{_ARGUMENTS.get(name, f'the items of {name}')} changed"
    if match := re.match(r"list\(dict\.keys\((.+?)\)\)\[", guard):
        name = _spell(match[1], owner)
        return f"{_ARGUMENTS.get(name, f'the keys of {name}')} or their order changed"
    if match := re.match(r"___check_obj_id\(([^,]+)\.__code__,", guard):
        return f"{_spell(match[1], owner)} was redefined"
    if match := re.match(r"not ___dict_contains\('(\w+)', (.+)\.__dict__\)", guard):
        return f"{_spell(f'{match[2]}.{match[1]}', owner)} was set"
    if match := re.match(r"___check_(?:type|obj)_id\(([^,]+),|expected type of '(.+?)' to be", guard):
        return f"{_spell(match[1] or match[2], owner)} was replaced"
    return f"an assumption of the last trace no longer holds ({_spell(guard, owner)[:120] or 'unknown'})"


def _redefinition(match: re.Match[str], frame: Frame) -> str:
    return f"{getattr(guarded_value(match[1], frame), '__name__', 'a class')}.{match[2]} was redefined"


def _tensor_change(name: str, aspect: str, index: str | None, before: str, after: str | None) -> str:
    if aspect == "dispatch key set":
        return f"the device, autocast state or inference mode of {name} changed"
    aspect = {"rank": "number of dimensions"}.get(aspect, aspect)
    dimension = f" in dimension {index}" if index else ""
    return f"the {aspect} of {name}{dimension} changed from {_dtype(before)} to {_dtype(after or 'another')}"


def _dtype(name: str) -> str:
    name = name.split(".")[0]
    return {"Float": "float32", "Double": "float64", "Half": "float16", "Long": "int64", "Int": "int32"}.get(name, name)


def _global_change(guard: str) -> str:
    settings = guard.partition(":")[2].split()
    if "grad_mode" in settings:
        return f"gradients were switched {'on' if torch.is_grad_enabled() else 'off'}"
    return f"a global setting of PyTorch changed ({', '.join(settings)})"


def _spell(expression: str, owner: str) -> str:
    """`self._modules['fc']._parameters['weight']` becomes `fc.weight`."""
    text = re.sub(r"\._(?:modules|parameters|buffers)\['([^']+)'\]", r".\1", expression)
    text = re.sub(r"\._(?:modules|parameters|buffers)\b", "", text)
    text = re.sub(r"G\['__import_\w+'\]\.(\w+)", r"the global \1", text)
    text = re.sub(r"G\['(\w+)'\]", r"the global \1", text)
    text = re.sub(r"\bkwargs\['(\w+)'\]", r"\1", text)
    text = re.sub(r"\bargs\[(\d+)\]", lambda match: f"argument {int(match[1]) + 1}", text)
    text = re.sub(r"___stack\d+", "an intermediate value", text)
    text = re.sub(r"\bself\.", f"{owner}." if owner else "", text)
    return re.sub(r"\bself\b", owner or "the model", text)
