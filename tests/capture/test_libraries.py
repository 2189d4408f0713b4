"""Libraries that change a module's class or its `forward`, or copy it, are given a wrapper."""

import pytest
from accelerate import hooks
from torch import distributed, nn
from torch.distributed.fsdp import FSDPModule, fully_shard
from torch.nn.utils import parametrizations, parametrize

import ortlab
from ortlab._capture.state import is_wrapped
from tests.parity.harness import WIDTH, Sandwich, Twins, assert_close, rows
from tests.support import count_ort_runs


@pytest.mark.parametrize("side", ["wrapped", "model"])
def test_parametrize(side):
    twins = Twins(nn.Linear(WIDTH, 3))
    twins.step(rows())
    for change in parametrizations.weight_norm, lambda model: parametrize.remove_parametrizations(model, "weight"):
        change(twins.plain)
        change(getattr(twins, side))
        twins.step(rows())
        assert_close(twins.wrapped.weight, twins.plain.weight)
        assert is_wrapped(twins.wrapped) and not is_wrapped(twins.model)
    assert type(twins.model) is nn.Linear


def test_a_class_with_slots():
    class Slotted(nn.Linear):
        __slots__ = ("extra",)

    Twins(Slotted(WIDTH, 3)).step(rows())


def test_a_replica_for_data_parallel_is_plain():
    replica = ortlab.wrap(nn.Linear(WIDTH, 3))._replicate_for_data_parallel()
    assert type(replica) is nn.Linear and replica.in_features == WIDTH


def test_accelerate_hooks_leave_the_plain_model_plain():
    class Doubling(hooks.ModelHook):
        def post_forward(self, module, output):
            return 2 * output

    twins, x = Twins(Sandwich()), rows()
    for change in lambda model: hooks.add_hook_to_module(model, Doubling()), hooks.remove_hook_from_module:
        change(twins.plain)
        change(twins.wrapped)
        twins.step(x)
        with count_ort_runs() as runs:
            assert_close(twins.model(x), twins.plain(x))
        assert not runs


def test_fully_shard(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    distributed.init_process_group("gloo", init_method=(tmp_path / "store").as_uri(), rank=0, world_size=1)
    try:
        twins, x = Twins(Sandwich()), rows()
        fully_shard(twins.wrapped, mesh=distributed.init_device_mesh("cpu", (1,)))
        assert is_wrapped(twins.wrapped) and isinstance(twins.wrapped, FSDPModule)
        for _ in range(2):
            twins.plain(x).sum().backward()
            with count_ort_runs() as runs:
                twins.wrapped(x).sum().backward()
            assert runs
        assert_close(twins.wrapped.top.weight.grad.full_tensor(), twins.plain.top.weight.grad)
    finally:
        distributed.destroy_process_group()
