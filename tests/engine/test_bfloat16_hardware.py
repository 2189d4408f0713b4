"""Where PyTorch multiplies bfloat16 in hardware and no installed provider does, the default leaves that work to it."""

import copy
import warnings

import pytest
import torch
import torch.nn.functional as F

import ortlab
from ortlab._engine import providers
from ortlab._engine.providers.cpu import bfloat16
from ortlab._engine.providers.cpu.bfloat16 import has_instructions
from tests.parity.harness import Sandwich, Twins, rows
from tests.support import set_processor

from .comparing import Function, step


@pytest.fixture(autouse=True)
def _hardware_without_openvino(_same_providers_on_every_processor, monkeypatch):
    monkeypatch.setattr(bfloat16, "has_instructions", lambda: True)
    monkeypatch.setattr(providers, "PROVIDERS", [providers.default()])
    bfloat16.tell_of_handicap.cache_clear()


@pytest.mark.parametrize(
    ("autocast", "name", "cure"),
    [
        (False, "Intel Xeon", "`ortlab runtime openvino`"),
        (True, "Intel Xeon", "`ortlab runtime openvino`"),
        (False, "AMD EPYC", 'provider="cpu"'),
    ],
)
def test_the_default_is_pytorch_and_says_once_what_to_do(monkeypatch, autocast, name, cure):
    set_processor(monkeypatch, cpu_name=name)
    dtype = torch.float32 if autocast else torch.bfloat16
    with warnings.catch_warnings(record=True, action="always") as caught, torch.autocast("cpu", enabled=autocast):
        for _ in range(2):
            twins = Twins(Sandwich().to(dtype))
            for count in 4, 5:
                twins.step(rows(count).to(dtype), in_ort=False)
    (message,) = [str(each.message) for each in caught if issubclass(each.category, ortlab.OrtlabWarning)]
    assert len(message.splitlines()) == 2 and cure in message
    report = ortlab.report(twins.wrapped)
    assert report.provider is None and "this processor multiplies bfloat16" in str(report)


@pytest.mark.parametrize(
    ("dtype", "options"),
    [
        (torch.bfloat16, {"provider": "cpu"}),
        (torch.bfloat16, {"strict": True}),
        (torch.bfloat16, {"recompute": "cheap"}),
        (torch.float16, {}),
        (torch.float32, {}),
    ],
)
def test_a_choice_of_ort_and_other_dtypes_stay_in_ort(dtype, options):
    model = ortlab.wrap(Sandwich().to(dtype), **options)
    model(rows().to(dtype)).sum().backward()
    assert ortlab.report(model).provider == "cpu" and not bfloat16.tell_of_handicap.cache_info().currsize


@pytest.mark.parametrize("window", [None, 100])
def test_long_attention_is_handed_to_pytorchs_bfloat16_kernel(window):
    places = torch.arange(300)
    mask = window and (places[:, None] - places).abs() < window
    plain = Function(lambda *operands: F.scaled_dot_product_attention(*operands, mask))
    operands = [torch.randn(1, 2, 300, 16).bfloat16().requires_grad_() for _ in range(3)]
    model = ortlab.wrap(plain, provider="cpu")
    torch.testing.assert_close(step(model, operands), step(plain, operands), rtol=0, atol=0)
    assert ortlab.report(model).provider == "cpu"


@pytest.mark.filterwarnings("ignore:ortlab leaves bfloat16")
def test_recompute_can_be_set_after_a_step_in_pytorch():
    plain, x = Sandwich(lambda self, hidden: hidden.sin().sin().sin()).bfloat16(), rows(64).bfloat16()
    model = ortlab.wrap(copy.deepcopy(plain))
    model(x).sum().backward()
    ortlab.set_recompute(model, "60%")
    for _ in range(2):
        model(x).sum().backward()
    summary = ortlab.plans(model).summary
    assert ortlab.report(model).provider == "cpu" and summary.stash_bytes <= 0.6 * summary.stash_bytes_off


@pytest.mark.parametrize(
    ("flags", "limit", "expected"),
    [
        ({"avx512_bf16": True}, "", True),
        ({"amx_bf16": True}, "ALL", True),
        ({"amx_bf16": True}, "avx2", False),
        ({}, "", False),
    ],
)
def test_the_instructions_are_those_that_onednn_may_use(monkeypatch, flags, limit, expected):
    found = {**torch.cpu.get_capabilities(), "amx_bf16": False, "avx512_bf16": False, **flags}
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: found)
    monkeypatch.setenv("ONEDNN_MAX_CPU_ISA", limit)
    assert has_instructions() == expected
