"""Tries the engine in a process of its own, where a broken native library cannot take the kernel with it.

Each finding is printed at once as a line of JSON, so those before a crash are not lost.
"""

import json
import warnings

import ortlab
from ortlab._base.errors import first_line
from ortlab._base.processor import processor

PREFIX = "ortlab-probe:"


def main() -> None:
    warnings.simplefilter("ignore")
    import torch

    _tell(threads=torch.get_num_threads(), cores=processor().cores)
    from ortlab._base.ort_internals import HAS_TRAINING

    _tell(has_training=HAS_TRAINING)
    from ortlab._engine import providers

    home = providers.default().device_type
    ran_in_ort, error = _train_step(home, "float32")
    _tell(error=error, ran_in_ort=ran_in_ort)
    cases = [(home, dtype) for dtype in ("float64", "bfloat16", "float16")]
    if accelerator := torch.accelerator.current_accelerator(check_available=True):
        cases.append((accelerator.type, "float32"))
    others = {f"{dtype} on {device}": _train_step(device, dtype)[0] for device, dtype in [*cases, (home, "autocast")]}
    _tell(in_ort={f"float32 on {home}": ran_in_ort} | others)


def _train_step(device: str, precision: str) -> tuple[bool, float]:
    """Whether ORT ran both passes, and the largest difference from PyTorch in the loss and the gradients."""
    import torch
    from torch import nn

    from ortlab._tools.inspection import describe

    torch.manual_seed(0)
    dtype = torch.float32 if precision == "autocast" else getattr(torch, precision)
    model = nn.Sequential(nn.Linear(8, 16), nn.GELU(), nn.LayerNorm(16), nn.Linear(16, 4)).to(device, dtype)
    batch = torch.randn(4, 8).to(device, dtype)
    wrapped = ortlab.wrap(model)
    results = []
    for module in model, wrapped:
        with torch.autocast(device, enabled=precision == "autocast"):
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
