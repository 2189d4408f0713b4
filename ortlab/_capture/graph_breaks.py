"""Where tracing stopped, and why, in plain words."""

import re
from dataclasses import dataclass, field
from enum import StrEnum
from types import CodeType

from .dynamo.conversion import Obstacle
from .dynamo.patches.shared import OWN_BREAK
from .sources import source_line
from .splitting import PART_PREFIX


@dataclass(slots=True)
class Gaps:
    """A gap is Python that runs outside every trace, as at a graph break. A wrapper's tracer keeps one of these.

    The operators in gaps are found by watching each call, which is slow. So a model without gaps is not watched.
    """

    exist: bool = False  # whether any Python runs outside the traces
    need_watching: bool = True  # also before a call has shown that there are none
    reasons: dict[int, str] = field(default_factory=dict)  # by id of running code: why its operators stay in PyTorch


class ObstacleKind(StrEnum):
    """Obstacles for which an export has advice. Each value completes "tracing stops at ..."."""

    CHECKPOINT = "a checkpoint"
    RECURRENT_LAYER = "a recurrent layer"
    BRANCH = "a branch on a tensor's value"
    VARYING_SHAPE = "a shape that depends on a tensor's values"
    ITEM = "a tensor's value that is read into Python"
    NUMPY = "NumPy"
    BACKWARD_HOOK = "a backward hook"
    # At these, ortlab's own patches end a graph.
    CUSTOM_FUNCTION = "a custom autograd Function"
    TENSOR_HOOK = "a tensor hook"


# Patterns in Dynamo's messages, of which the first that is found holds. They only choose words, and steer nothing.
_OBSTACLES = {
    r"checkpoint": ObstacleKind.CHECKPOINT,
    r"nested_tensor": "a nested tensor",
    r"RNN|LSTM": ObstacleKind.RECURRENT_LAYER,
    r"[Dd]ata.dependent (branching|jump|assert)|generic_jump": ObstacleKind.BRANCH,
    r"Dynamic shape operator|[Dd]ynamic slicing|dynamic_output_shape": ObstacleKind.VARYING_SHAPE,
    r"item\(\)|tolist|[Dd]ata.dependent|non-Tensor": ObstacleKind.ITEM,
    r"[Nn]um[Pp]y": ObstacleKind.NUMPY,
    r"builtin.*`?print": "a print",
    r"[Ll]ogg(er|ing)": "logging",
    r"backward hook|[Bb]ackwards? hooks": ObstacleKind.BACKWARD_HOOK,
    r"autograd\.grad|Tensor\.backward": "a backward pass",
    r"compiler\.disable": "a function under torch.compiler.disable",
}


def place(code: CodeType) -> str:
    name = re.sub(rf"torch_dynamo_resume_in_|_at_\d+|(\.<locals>\.)?{PART_PREFIX}\w+$", "", code.co_qualname)
    return f"{name} ({source_line(code.co_filename, code.co_firstlineno)})"


def bound_note(code: CodeType, traces: int) -> str:
    return (
        f"{place(code)} was traced {traces} times, which is its bound. Where no earlier trace fits, it now runs as "
        "plain Python, and the modules that it calls are traced one by one. The transitions show what kept changing."
    )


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
    called = re.search(r"qualname: ([\w.]+)", message)  # the rest of the message speaks of Dynamo's insides
    return f"a call of {called[1]}, which cannot be traced" if called else "Python that cannot be traced"
