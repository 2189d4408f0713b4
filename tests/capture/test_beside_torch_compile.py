"""Before torch 2.13, the traces of wrappers and of torch.compile hang in one list."""

import torch
from torch import nn

import ortlab
from tests.parity.harness import WIDTH, Sandwich, Twins, assert_close, rows
from tests.support import count_ort_runs


def test_many_wrappers_leave_torch_compile_its_own_traces():
    class Scaled(nn.Linear):
        def forward(self, x):
            return super().forward(x) * 2

    x, graphs = rows(), []
    wrappers = [ortlab.wrap(Scaled(WIDTH, 2)) for _ in range(9)]  # it gives a function up after eight traces
    for wrapped in wrappers:
        wrapped(x)
    model = ortlab.unwrap(wrappers[0])
    compiled = torch.compile(model, backend=lambda graph, inputs: graphs.append(graph) or graph)
    with count_ort_runs() as runs:
        assert_close(compiled(x), model(x))
        with torch.compiler.set_stance("eager_on_recompile"):  # which takes the trace of any backend
            assert_close(compiled(x), model(x))
    assert len(graphs) == 1 and not runs


def test_each_rounds_a_size_in_its_own_way():
    """Dynamo caches its handler of each builtin for the whole process, whoever traced first."""

    def filling(self, h):
        return h * round(h.shape[0], -1) / 10

    torch.compile(Sandwich(filling), backend="eager", dynamic=True, fullgraph=True)(rows(20))
    twins = Twins(Sandwich(filling))
    for count in 14, 16, 27:
        twins.step(rows(count))
