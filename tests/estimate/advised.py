"""Run as a program: makes an estimate, trains each row at its largest batch, and prints the process's peaks."""

import copy
import gc
import json
import sys
from pathlib import Path

import torch

import ortlab
from benchmarks.memory import status_mib

from .models import Transformer, tokens


def peak_of(model, batch):
    optimizer = torch.optim.AdamW(model.parameters())
    Path("/proc/self/clear_refs").write_text("5")  # forgets the peak so far
    for _ in range(2):
        optimizer.zero_grad()
        model(batch).backward()
        optimizer.step()
    return status_mib("VmHWM") * 2**20


def main(limit):
    model = Transformer(2, 16)
    peak_of(model, tokens(100, 256))  # earlier steps leave gaps in the heap
    estimate = ortlab.estimate(model, tokens(2, 256), optimizer="AdamW", within=limit)
    estimate._repr_html_()
    print(estimate, file=sys.stderr)  # shown if the test fails
    peaks = {}
    for row in estimate.rows:
        variables = {"model": copy.deepcopy(model)}
        assert "mallopt" not in row.code
        exec(row.code, variables)
        peaks[row.setting] = peak_of(variables.pop("model"), tokens(row.largest_batch, 256))
        gc.collect()
    print(json.dumps(peaks))


if __name__ == "__main__":
    main(sys.argv[1])
