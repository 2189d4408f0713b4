"""An exported file in Netron, inside the output of a cell. It needs no port, no outside host and no kernel."""

import re
from base64 import b64encode
from collections import Counter
from dataclasses import dataclass

import onnx
from onnx import helper

from ortlab._step.blocks import paths_to
from ortlab._step.units import printable
from ortlab._tools.notebook.netron import MOST_NODES, netron_files
from ortlab._tools.notebook.outputs import packed, static
from ortlab._tools.views.document import Paragraph, muted


@dataclass(frozen=True, repr=False)
class NetronView:
    """The nodes of a file, or of one module in it, without the weights."""

    model: onnx.ModelProto
    name: str
    caption: str

    @classmethod
    def of(cls, outline: onnx.ModelProto, name: str, module: str | None) -> "NetronView":
        """A file with more nodes than Netron lays out in a page opens at its largest module that fits."""
        counts = Counter(each for node in outline.graph.node for each in _modules_around(node))
        total = len(outline.graph.node)
        if module is None and total <= MOST_NODES:
            return cls(outline, name, f"{name}: {total:,} nodes")
        fitting = [path for path, count in counts.most_common() if count <= MOST_NODES and path != "optimizer"]
        blocks = [path for path in fitting if path.rpartition(".")[2].isdigit()]
        shown = module or next(iter(blocks + fitting), "")
        if shown not in counts or counts[shown] > MOST_NODES:
            problem = (
                f"has more than {MOST_NODES:,} nodes" if shown in counts else "is no module with nodes in the file"
            )
            raise ValueError(f"{shown!r} {problem}; try {', '.join((blocks + fitting)[:3]) or 'the Netron app'}")
        caption = f"{shown} in {name}: {counts[shown]:,} of {total:,} nodes"
        hint = "" if module else ". The whole is too large for a page; name another module to see that."
        return cls(_part(outline, shown), name, caption + hint)

    def __repr__(self) -> str:
        return printable(f"Netron on {self.caption}")

    def _repr_html_(self) -> str:
        model = self.model.SerializeToString()
        pack = packed({"files": netron_files(model), "model": b64encode(model).decode(), "name": self.name})
        start = f'showExported(document.currentScript.previousElementSibling, "{pack}");'
        script = "\n".join([static("netron.js"), start])
        waiting = muted("Netron shows here once the notebook is trusted.").html()
        caption = Paragraph(self.caption).html()
        return f'{caption}<div class="ortlab-netron">{waiting}</div><script>{{\n{script}\n}}</script>'


def _modules_around(node: onnx.NodeProto) -> list[str]:
    """`blocks.0.mlp/backward/Gemm_7` lies in `blocks`, `blocks.0` and `blocks.0.mlp`."""
    match = re.match(r"(?!backward/|recompute/|sizes/)([^/ ]+)/", node.name)
    return paths_to(match[1]) if match else []


def _part(outline: onnx.ModelProto, module: str) -> onnx.ModelProto:
    graph = outline.graph
    nodes = [node for node in graph.node if module in _modules_around(node)]
    used = {name for node in nodes for name in (*node.input, *node.output)}
    inputs, outputs, constants, described = (
        [each for each in listed if each.name in used]
        for listed in (graph.input, graph.output, graph.initializer, graph.value_info)
    )
    part = helper.make_graph(nodes, module, inputs, outputs, constants, value_info=described)
    return helper.make_model(part, opset_imports=outline.opset_import, ir_version=outline.ir_version)
