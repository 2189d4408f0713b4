"""Runs all that needs a GPU, in parts of under ten minutes each, and says which passed. It downloads nothing.

    python -m tests.cuda [PART ...]

It needs onnxruntime-gpu, pytest, expecttest, transformers and peft. `--on cpu` tries the command itself without a GPU.
"""

import argparse
import os
import subprocess
import sys
import time
from pathlib import Path

from benchmarks.gpu import TARGETS
from ortlab import OrtlabError
from ortlab._engine.providers import check_name

LIMIT = 570  # seconds
PYTEST = "-m", "pytest", "--quiet", "-p", "no:cacheprovider", "-rfEs"
TORCHRUN = "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"
PARTS = {
    "session": (*PYTEST, "tests/cuda/test_session.py"),
    "steps": (*PYTEST, "tests/cuda/test_steps.py"),
    "ddp": (*TORCHRUN, "-m", "tests.cuda.distributed_worker"),
    "parity": (*PYTEST, "-p", "tests.cuda.place", "tests/parity"),
    "unnamed": (*PYTEST, "tests/estimate/test_cuda.py"),  # a GPU without the provider
    **{
        f"samples-{dtype}": (*PYTEST, "tests/cuda/test_samples.py", "-k", f"numbers and torch.{dtype}")
        for dtype in ("float32", "bfloat16", "float16")
    },
    **{f"benchmark-{job}": ("-m", "benchmarks.gpu", job) for job in TARGETS},
}
WITHOUT_GPU = "--device", "cpu", "--shrink", "64", "--rounds", "2", "--only", "ortlab"


def passes(part, place):
    command = [sys.executable, *PARTS[part], *(WITHOUT_GPU if place == "cpu" and "benchmark" in part else ())]
    environment = os.environ | {"ORTLAB_CUDA": place, "HF_HUB_OFFLINE": "1"}
    try:
        finished = subprocess.run(command, cwd=Path(__file__).parents[2], env=environment, timeout=LIMIT, check=False)
    except subprocess.TimeoutExpired:
        print(f"{part} was stopped after {LIMIT} s")
        return False
    return finished.returncode == 0


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"default: all of {', '.join(PARTS)}")
    parser.add_argument("--on", choices=["gpu", "cpu"], default="gpu")
    options = parser.parse_args()
    if unknown := set(options.parts) - set(PARTS):
        parser.error(f"no part is named {', '.join(sorted(unknown))}")
    if options.on == "gpu":
        check_name("cuda")
    lines = []
    for part in options.parts or PARTS:
        print(f"\n== {part}", flush=True)
        start = time.monotonic()
        lines.append(f"{'passed' if passes(part, options.on) else 'FAILED'}  {part}, {time.monotonic() - start:.0f} s")
    print("", *lines, sep="\n")
    return any(line.startswith("FAILED") for line in lines)


if __name__ == "__main__":
    try:
        sys.exit(main())
    except OrtlabError as error:
        sys.exit(str(error))
