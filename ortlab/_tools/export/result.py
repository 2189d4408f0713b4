"""What `export` returns: the files that it wrote, and how to feed them."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

import onnx
from onnx import helper

from ortlab._step.units import format_bytes
from ortlab._tools.views import html

from .netron import NetronView

_MOST_ROWS = 8
_HEADER = "", "Name", "Type", "Shape"
Row = tuple[str, str, str, str]


@dataclass(frozen=True, repr=False)
class Exported:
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
        graph = self.outline.graph
        inputs = _described(each for each in graph.input if each.name in self.batch)
        if state := [each.name for each in graph.input if each.name not in self.batch]:
            moments = [name for name in state if name.startswith("optimizer.")]
            settings = [name for name in state[-3:] if name in ("lr", "max_grad_norm", "seed")]
            own = len(state) - len(moments) - len(settings)
            inputs += [_counted("KEY", own, "of the state_dict"), _counted("optimizer.*", len(moments), "of its state")]
            inputs += _described(each for each in graph.input if each.name in settings)
        shown = 1 if state else _MOST_ROWS
        outputs = _described(graph.output[:shown])
        rest = [each.name for each in graph.output[shown:]]
        for prefix, meaning in ("grad.", "of gradients"), ("next.", "to feed back"):
            outputs.append(_counted(f"{prefix}KEY", sum(name.startswith(prefix) for name in rest), meaning))
        outputs.append(_counted("...", 0 if state else len(rest), "more"))
        sides = ("In", inputs), ("Out", outputs)
        return [("" if at else side, *row) for side, rows in sides for at, row in enumerate(filter(any, rows))]

    def __repr__(self) -> str:
        return "\n".join([": ".join(self._title()), *html.text_table(_HEADER, self._rows()), *self.notes])

    def _repr_html_(self) -> str:
        rows = [(side, html.code(name), *rest) for side, name, *rest in self._rows()]
        return html.card(*self._title(), [html.table("", _HEADER, rows), *map(html.paragraph, self.notes)])


def _described(values: Iterable[onnx.ValueInfoProto]) -> list[tuple[str, str, str]]:
    def describe(value: onnx.ValueInfoProto) -> tuple[str, str, str]:
        kind = value.type.tensor_type
        shape = " × ".join(dim.dim_param or str(dim.dim_value) for dim in kind.shape.dim) or "scalar"
        return value.name, str(helper.tensor_dtype_to_np_dtype(kind.elem_type)), shape

    return list(map(describe, values))


def _counted(name: str, count: int, meaning: str) -> tuple[str, str, str]:
    return (name, "", f"{count} {'tensors' if count > 1 else 'tensor'} {meaning}") if count else ("", "", "")
