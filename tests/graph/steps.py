"""Steps made up without an engine, in the shape that the engine gives them."""

from dataclasses import replace

from ortlab._step.step import PythonOpInfo, RegionInfo, Step, StepNode, TensorInfo

HIDDEN = TensorInfo((4, 128, 256), "float32", 4)
SLOTS = TensorInfo((512,), "int64", 8)
STAGES = ("exported", "gradient", "optimized", "forward", "backward")
GRADIENTS = {
    "Gemm": ("Gemm", "Gemm", "ReduceSum"),
    "MatMul": ("FusedMatMul", "FusedMatMul"),
    "Add": ("Sum",),
    "Reshape": ("Reshape",),
    "aten.cumsum": (),
}


class StepBuilder:
    def __init__(self):
        self.forward, self.modules, self.region = [], {"": "Net"}, "r0"

    def add(self, op, module, *inputs, cls="Module", runs_in="ort", stash=0, **fields):
        name = f"n{len(self.forward)}"
        self.modules.setdefault(module, cls)
        region = self.region if runs_in == "ort" else None
        fields = {"shapes": (HIDDEN,), "source": "net.py:7", "onnx_name": name, "region": region} | fields
        self.forward.append(
            StepNode(name, op, "forward", runs_in, module, inputs=inputs, stashed_bytes=stash, **fields)
        )
        return name

    def linear(self, module, x):
        return self.add("Gemm", module, x, cls="Linear", stash=HIDDEN.nbytes, flops=1000)

    def step(self, *, backward=True, recompute=(), onnx=lambda stage: stage.encode()):
        nodes = self.forward + (self._backward(recompute) if backward else [])
        stages = STAGES if backward else ("exported", "forward")
        regions = {node.region: RegionInfo(node.region, node.module, stages, onnx) for node in nodes if node.region}
        return Step("Net", tuple(nodes), regions, self.modules, backward, backward, "ort", len(self.forward))

    def _backward(self, recompute):
        nodes, incoming = [], {node.id: [] for node in self.forward}
        for node in reversed(self.forward):
            twin = replace(node, phase="backward", counterpart=node.id, stashed_bytes=0)
            feeders = incoming[node.id]
            if node.op in recompute:
                nodes.append(replace(twin, id=f"{node.id}r", recomputed=True, inputs=()))
                feeders = [*feeders, nodes[-1].id]
            ops = (node.op,) if node.python_op else GRADIENTS.get(node.op, (f"{node.op}Grad",))
            for index, op in enumerate(ops):
                nodes.append(replace(twin, id=f"{node.id}g{index}", op=op, inputs=tuple(feeders)))
            for source in node.inputs if ops else ():
                incoming[source].append(nodes[-1].id)
        return nodes


def transformer(blocks=4, *, experts=False, mixer="mixer", **options):
    net = StepBuilder()
    x = net.add("Gather", "embed", cls="Embedding", stash=SLOTS.nbytes)
    for index in range(blocks):
        block, net.region = f"blocks.{index}", f"r{index + 1}"
        net.modules |= {"blocks": "ModuleList", block: "Block", f"{block}.attention": "Attention"}
        net.modules[f"{block}.{mixer}"] = "Mixer"
        h = net.add("LayerNormalization", f"{block}.norm1", x, cls="LayerNorm", stash=HIDDEN.nbytes)
        q, k, v = (net.linear(f"{block}.attention.{name}", h) for name in ("query", "key", "value"))
        h = net.add("Softmax", f"{block}.attention", net.add("MatMul", f"{block}.attention", q, k), stash=2_000_000)
        x = net.add("Add", block, x, net.add("MatMul", f"{block}.attention", h, v))
        h = net.add("LayerNormalization", f"{block}.norm2", x, cls="LayerNorm", stash=HIDDEN.nbytes)
        if experts:
            slots = net.add("aten.cumsum", f"{block}.{mixer}", h, runs_in="torch", reason="ORT has no int64 cumsum")
            info = PythonOpInfo("net.Dispatch", ("513", HIDDEN, SLOTS, "'top1'"), (SLOTS,), 528_384, 524_288)
            h = net.add("Dispatch", f"{block}.{mixer}", h, slots, runs_in="pythonop", python_op=info, stash=4096)
        h = net.add("Gelu", f"{block}.{mixer}.act", net.linear(f"{block}.{mixer}.up", h), cls="GELU", stash=2_000_000)
        x = net.add("Add", block, x, net.linear(f"{block}.{mixer}.down", h))
    net.region = "head"
    net.add("SoftmaxCrossEntropyLoss", "", net.add("Reshape", "", net.linear("head", x)), stash=2_000_000)
    return net.step(**options)
