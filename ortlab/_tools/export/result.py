"""What `export` returns: the files that it wrote, and how to feed them."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

import onnx
from onnx import helper

from ortlab._step.units import counted, format_bytes
from ortlab._tools.views.document import Displayable, Document, Paragraph, Table, code

from .files import GRADIENT, NEXT, SEED_KEY
from .netron import NetronView
from .optimizers import BETAS, MAX_NORM, MOMENTS, MOMENTUM, RATES

_MOST_ROWS = 8
_HEADER = "", "Name", "Type", "Shape"
Cells = tuple[str, str, str]  # a name, a type and a shape
Row = tuple[str, str, str, str]  # and before those, "In" or "Out"


@dataclass(frozen=True, repr=False)
class Exported(Displayable):
    """The summary of an export. It is a path too, so `onnxruntime.InferenceSession(exported)` opens the model."""

    kind: str  # "inference", "gradients" or "training step"
    files: dict[Path, int]  # with their bytes; the model comes first
    notes: tuple[str, ...]
    outline: onnx.ModelProto = field(compare=False)  # the model without its weights
    batch: tuple[str, ...]

    @property
    def path(self) -> Path:
        return next(iter(self.files))

    def __fspath__(self) -> str:
        return str(self.path)

    def netron(self, module: str | None = None) -> NetronView:
        """Opens the file in Netron, as the output of a cell: all of it, or the nodes of one module."""
        return NetronView.of(self.outline, self.path.name, module)

    def _title(self) -> tuple[str, str]:
        kind = {"inference": "Inference model", "gradients": "Loss and gradients"}.get(self.kind, "Training step")
        files = " and ".join(f"{path.name} ({format_bytes(size)})" for path, size in self.files.items())
        return kind, f"{len(self.outline.graph.node):,} nodes in {files}"

    def _rows(self) -> list[Row]:
        """The batch and the results one by one, and the many tensors of the state as counts."""
        graph = self.outline.graph
        inputs = _described(each for each in graph.input if each.name in self.batch)
        results = [each for each in graph.output if not each.name.startswith((GRADIENT, NEXT))]
        if self.kind == "inference":
            results = list(graph.output)
        outputs = _described(results[:_MOST_ROWS]) + _counted("...", len(results[_MOST_ROWS:]), "more")
        if self.kind != "inference":
            inputs += self._state_rows()
            for prefix, meaning in (GRADIENT, "of gradients"), (NEXT, "to feed back"):
                outputs += _counted(f"{prefix}KEY", sum(each.name.startswith(prefix) for each in graph.output), meaning)
        sides = ("In", inputs), ("Out", outputs)
        return [("" if at else side, *row) for side, rows in sides for at, row in enumerate(rows)]

    def _state_rows(self) -> list[Cells]:
        state = [each for each in self.outline.graph.input if each.name not in self.batch]
        own_keys = (RATES, MOMENTUM, BETAS, MAX_NORM, SEED_KEY) if self.kind == "training step" else (SEED_KEY,)
        settings = [each for each in state if each.name in own_keys]
        moments = sum(each.name.startswith(MOMENTS) and each.name not in own_keys for each in state)
        return [
            *_counted("KEY", len(state) - moments - len(settings), "of the state_dict"),
            *_counted(f"{MOMENTS}*", moments, "of its state"),
            *_described(settings),
        ]

    def _document(self) -> Document:
        rows = [(side, code(name), *rest) for side, name, *rest in self._rows()]
        return Document(*self._title(), [Table(_HEADER, rows), *map(Paragraph, self.notes)])


def _described(values: Iterable[onnx.ValueInfoProto]) -> list[Cells]:
    def describe(value: onnx.ValueInfoProto) -> Cells:
        kind = value.type.tensor_type
        shape = " × ".join(dim.dim_param or str(dim.dim_value) for dim in kind.shape.dim) or "scalar"
        return value.name, str(helper.tensor_dtype_to_np_dtype(kind.elem_type)), shape

    return list(map(describe, values))


def _counted(name: str, count: int, meaning: str) -> list[Cells]:
    """One row, or none if the count is 0."""
    return [(name, "", f"{counted(count, 'tensor')} {meaning}")] if count else []
