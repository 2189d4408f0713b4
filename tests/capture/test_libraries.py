"""Libraries that change a module's class or its `forward`, or copy it, are given a wrapper."""

import pytest
import torch
from accelerate import Accelerator, hooks
from accelerate.state import AcceleratorState
from accelerate.utils import extract_model_from_parallel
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


def with_mixed_precision(model):
    try:
        return Accelerator(cpu=True, mixed_precision="bf16").prepare(model)
    finally:
        AcceleratorState._reset_state(reset_partial_state=True)


def with_decorated_forward(model):
    forward = model.forward
    model.forward = lambda x: 2 * forward(x)


def with_both(model):
    with_decorated_forward(model)
    with_mixed_precision(model)


@pytest.mark.parametrize("change", [with_mixed_precision, with_decorated_forward, with_both])
def test_a_new_forward_leaves_the_plain_model_plain(change):
    twins, x = Twins(Sandwich()), rows()
    change(twins.plain)
    change(twins.wrapped)
    for model in twins.wrapped, twins.model, twins.wrapped.forward, twins.model.forward:
        with count_ort_runs() as runs:
            torch.testing.assert_close(model(x), twins.plain(x), rtol=0.02, atol=0.02)  # bfloat16's rounding
        assert bool(runs) == (model not in (twins.model, twins.model.forward))


def test_mixed_precision_can_be_taken_off_again():
    twins = Twins(Sandwich())
    extract_model_from_parallel(with_mixed_precision(twins.wrapped), keep_fp32_wrapper=False)
    twins.step(rows())
    twins.agree(lambda model: model.forward(rows()))
    assert not is_wrapped(twins.model.forward.__self__)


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
