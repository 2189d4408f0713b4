"""Tries the engine in a process of its own, where a broken native library cannot take the kernel with it.

Each finding is printed at once as a line of JSON, so those before a crash are not lost.
"""

import json
import warnings
from typing import TYPE_CHECKING, NamedTuple

import ortlab
from ortlab._base.errors import first_line

if TYPE_CHECKING:
    import torch

PREFIX = "ortlab-probe:"
_BFLOAT16_INSTRUCTIONS = {"amx_bf16": "AMX", "avx512_bf16": "AVX512-BF16"}


class Processor(NamedTuple):
    """This machine's processor, as torch sees it."""

    name: str
    cores: int
    bfloat16: str  # its instructions for products in bfloat16, if it has any


def processor() -> Processor:
    import torch

    found = torch.cpu.get_capabilities()
    instructions = " and ".join(words for flag, words in _BFLOAT16_INSTRUCTIONS.items() if found.get(flag))
    return Processor(found.get("cpu_name") or found["architecture"], found["num_logical_cores"], instructions)


def main() -> None:
    warnings.simplefilter("ignore")
    import torch

    _tell(threads=torch.get_num_threads(), cores=processor().cores)
    from ortlab._base.ort_internals import HAS_TRAINING

    _tell(has_training=HAS_TRAINING)
    from ortlab._engine import providers

    home = providers.default().device_type
    cases = [(home, dtype) for dtype in (torch.float32, torch.float64, torch.bfloat16, torch.float16)]
    if accelerator := torch.accelerator.current_accelerator(check_available=True):
        cases.append((accelerator.type, torch.float32))
    in_ort = {}
    for device, dtype in cases:
        ran_in_ort, error = _train_step(device, dtype)
        in_ort[f"{str(dtype).removeprefix('torch.')} on {device}"] = ran_in_ort
        if (device, dtype) == cases[0]:
            _tell(error=error, ran_in_ort=ran_in_ort)
    in_ort[f"autocast on {home}"] = _train_step(home, torch.float32, autocast=True)[0]
    _tell(in_ort=in_ort)


def _train_step(device: str, dtype: "torch.dtype", autocast: bool = False) -> tuple[bool, float]:
    """Whether ORT ran both passes, and the largest difference from PyTorch in the loss and the gradients."""
    import torch
    from torch import nn

    from ortlab._tools.inspection import describe

    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 16), nn.GELU(), nn.LayerNorm(16), nn.Linear(16, 4)).to(device, dtype)
    batch = torch.randn(4, 8).to(device, dtype)
    wrapped = ortlab.wrap(model)
    results = []
    for module in model, wrapped:
        with torch.autocast(device, enabled=autocast):
            loss = module(batch).square().mean()
        values = loss.detach(), *torch.autograd.grad(loss, list(model.parameters()))
        results.append(torch.cat([value.flatten() for value in values]))
    phases = {node.phase for node in describe(wrapped).nodes if node.runs_in == "ort"}
    return phases == {"forward", "backward"}, (results[0] - results[1]).abs().max().item()


def _tell(**findings: object) -> None:
    print(PREFIX + json.dumps(findings), flush=True)


if __name__ == "__main__":
    try:
        main()
    except Exception as error:
        # ortlab's own error about a broken runtime only points back to the doctor.
        cause = (isinstance(error, ortlab.OrtlabError) and error.__context__) or error
        _tell(failure=f"{type(cause).__name__}: {first_line(cause)}")
