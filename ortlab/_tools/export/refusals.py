"""What an export says when it refuses: the thing, its module and line, the reason, and a way out."""

from pathlib import Path

from ortlab._base.errors import OrtlabError
from ortlab._capture.dynamo.conversion import Obstacle
from ortlab._capture.graph_breaks import ObstacleKind, obstacle_in_words
from ortlab._capture.sources import file_name, source_line
from ortlab._engine.assemble.pure_reading import Unwritable
from ortlab._engine.origins import Origin, Scope

_NO_PYTHON = "An exported file runs no Python"
_OTHERWISE = "Move it out of forward, or skip it under `if not torch.compiler.is_compiling()` if the result is the same"
_WAYS_OUT: dict[str, str] = {
    ObstacleKind.CUSTOM_FUNCTION: "Write it with PyTorch's operators; `y.detach() + (z - z.detach())` has y's value "
    "and the gradient of z",
    ObstacleKind.BRANCH: "Compute both sides, and choose with torch.where",
    ObstacleKind.ITEM: "Keep the value in a tensor, without .item(), .tolist() or float()",
    ObstacleKind.VARYING_SHAPE: "Keep every element, and weigh them by a mask",
    ObstacleKind.CHECKPOINT: 'Switch checkpointing off, and export ortlab.wrap(model, recompute="layers"), which '
    "saves as much",
    ObstacleKind.RECURRENT_LAYER: "Write its steps with nn.Linear in a Python loop, which fixes the length",
    ObstacleKind.BACKWARD_HOOK: "Remove the hook for the export",
    ObstacleKind.TENSOR_HOOK: "Remove the hook for the export",
    ObstacleKind.NUMPY: "Use PyTorch's operators there",
}
_CALLERS_OF_MODEL = [str(Path(__file__).with_name(name)) for name in ("example.py", "tracing.py")]


def is_own_line(source: str) -> bool:
    """The innermost line outside torch is ortlab's own if the model is all torch.nn."""
    return source.rpartition(":")[0] in map(file_name, _CALLERS_OF_MODEL)


def _place(module: str, source: str) -> str:
    return (module or "the model") + (f" ({source})" if source and not is_own_line(source) else "")


def _place_of(origin: Origin, scope: Scope) -> str:
    return _place(scope.path(origin.modules[-1][0]), origin.source)


def of_obstacle(obstacle: Obstacle, module: str) -> OrtlabError:
    what = obstacle_in_words(obstacle)
    where = _place(module, source_line(*obstacle.source) if obstacle.source else "")
    return OrtlabError(f"cannot export {what} in {where}. {_NO_PYTHON}. {_WAYS_OUT.get(what, _OTHERWISE)}.")


def of_operator(error: Unwritable, scope: Scope) -> OrtlabError:
    return OrtlabError(
        f"cannot export {error.name} in {_place_of(error.origin, scope)}: {error.reason}. Write it with the operators "
        "that ortlab runs in ONNX Runtime (docs/operators.md), or compute it beforehand and pass it as an argument."
    )


def of_python_state(change: str) -> OrtlabError:
    return OrtlabError(
        f"cannot export a call that changes the Python values that it reads: {change.replace('model.', '', 1)}. "
        f"{_NO_PYTHON}. Keep that state in a buffer, with register_buffer."
    )


def of_changing_operand(origin: Origin, scope: Scope) -> OrtlabError:
    return OrtlabError(
        f"cannot export a value in {_place_of(origin, scope)} that differs from call to call, and is neither an "
        "argument nor a buffer. Pass it as a tensor, keep it with register_buffer, or draw it with torch.rand."
    )
