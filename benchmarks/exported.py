"""Times an exported training step beside PyTorch's, and measures the peak of each process (Linux).

    python -m benchmarks.exported [JOB ...]

Each side runs on one thread in fresh processes, taking turns, and is timed in processor time. The file's process
imports neither PyTorch nor ortlab, and its session has default options otherwise. A peak is that of the whole process,
libraries and weights included, from its first step on.
"""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

JOBS = "digits", "classify", "chat"
ROUNDS, SECONDS = 3, 2


def build(name: str) -> tuple[Any, dict[str, Any], Any]:
    """The model, its batch and its optimizer."""
    import torch

    from benchmarks import jobs

    if name == "digits":
        from notebooks.course import DigitTransformer, load_digits

        images, labels = load_digits()
        model, batch = DigitTransformer(), {"images": images[:64], "target": labels[:64]}
    else:
        model, batch = jobs.build(name)
    return model, batch, torch.optim.AdamW([each for each in model.parameters() if each.requires_grad], 1e-5)


def export(name: str, folder: str, recompute: str) -> None:
    import numpy as np
    from torch.nn.functional import cross_entropy

    import ortlab

    model, batch, optimizer = build(name)
    start, loss = time.process_time(), cross_entropy if "target" in batch else None
    ortlab.export(
        ortlab.wrap(model, recompute=recompute), f"{folder}/{recompute}.onnx", (), batch, loss=loss, optimizer=optimizer
    )
    print(time.process_time() - start)
    np.savez(f"{folder}/batch.npz", **{key: each.numpy() for key, each in batch.items()})


def step_in_pytorch(name: str) -> Callable[[], None]:
    from torch.nn.functional import cross_entropy

    model, batch, optimizer = build(name)

    def step() -> None:
        loss = cross_entropy(model(batch["images"]), batch["target"]) if "target" in batch else model(**batch).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def step_in_file(folder: str, recompute: str) -> Callable[[], None]:
    import numpy as np
    import onnxruntime
    from safetensors.numpy import load_file

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(f"{folder}/{recompute}.onnx", options)
    state, batch = load_file(f"{folder}/{recompute}.safetensors"), dict(np.load(f"{folder}/batch.npz"))
    keys = [each.name.removeprefix("next.") for each in session.get_outputs()[1:]]
    return lambda: state.update(zip(keys, session.run(None, state | batch)[1:], strict=True))


def print_time_and_peak(step: Callable[[], None]) -> None:
    seconds: list[float] = []
    Path("/proc/self/clear_refs").write_text("5")  # forgets the peak of loading
    while len(seconds) < 4 or sum(seconds[2:]) < SECONDS:
        start = time.process_time()
        step()
        seconds.append(time.process_time() - start)
    peak = next(line for line in Path("/proc/self/status").read_text().splitlines() if line.startswith("VmHWM"))
    print(statistics.median(seconds[2:]), int(peak.split()[1]) / 1024)


def in_new_process(*words: str) -> list[float]:
    # The training build of ORT would import PyTorch by itself.
    start = "import runpy, sys; sys.modules['onnxruntime.training'] = None; "
    command = [sys.executable, "-c", f"{start}runpy.run_module({__spec__.name!r}, {{}}, '__main__', True)", *words]
    printed = subprocess.run(
        command, env=os.environ | {"OMP_NUM_THREADS": "1"}, check=True, stdout=subprocess.PIPE
    ).stdout
    return [float(word) for word in printed.split()]


def main(names: list[str]) -> None:
    header = "job", "export, s", "PyTorch, ms", "file, ms", "file / PyTorch", "PyTorch, MiB", "file, MiB"
    print("|", " | ".join(header), "|\n" + "|---" * len(header) + "|")
    for job in names or JOBS:
        name, _, recompute = job.partition(":")  # as in chat:layers
        recompute, in_pytorch, in_file = recompute or "off", [], []
        with tempfile.TemporaryDirectory() as folder:
            (exporting,) = in_new_process("--export", name, folder, recompute)
            for _ in range(ROUNDS):
                in_pytorch.append(in_new_process("--pytorch", name))
                in_file.append(in_new_process("--file", folder, recompute))
        ratios = sorted(file[0] / eager[0] for eager, file in zip(in_pytorch, in_file, strict=True))
        times = [1000 * statistics.median(seconds for seconds, _ in side) for side in (in_pytorch, in_file)]
        peaks = [statistics.median(peak for _, peak in side) for side in (in_pytorch, in_file)]
        ratio = f"{statistics.median(ratios):.2f} ({ratios[0]:.2f}-{ratios[-1]:.2f})"
        cells = [job, f"{exporting:.0f}", *(f"{each:.1f}" for each in times), ratio, *(f"{each:.0f}" for each in peaks)]
        print("|", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["--export", name, folder, recompute]:
            export(name, folder, recompute)
        case ["--pytorch", name]:
            print_time_and_peak(step_in_pytorch(name))
        case ["--file", folder, recompute]:
            print_time_and_peak(step_in_file(folder, recompute))
        case names:
            main(names)
