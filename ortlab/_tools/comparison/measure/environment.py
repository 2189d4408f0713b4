"""The versions and hardware that a result was measured on."""

import os
import platform
from datetime import UTC, datetime
from importlib import metadata
from pathlib import Path

import psutil
import torch

from ortlab._step.units import format_bytes

_DISTRIBUTIONS = "ortlab", "torch", "onnxruntime-training-cpu", "onnxruntime-training", "onnxruntime"


def environment() -> dict[str, str]:
    found = {name: version for name in _DISTRIBUTIONS if (version := _version(name))} | {
        "torch": str(torch.__version__),  # unlike pip's record, it names the build
        "python": platform.python_version(),
        "system": f"{platform.system()} {platform.machine()}",
        "processor": _processor(),
        "cores": str(os.cpu_count()),
        "threads": str(torch.get_num_threads()),
        "memory": format_bytes(psutil.virtual_memory().total),
        "date": datetime.now(UTC).strftime("%Y-%m-%d"),
    }
    if torch.cuda.is_initialized():
        found["accelerator"] = torch.cuda.get_device_name()
    return found


def _version(distribution: str) -> str | None:
    try:
        return metadata.version(distribution)
    except metadata.PackageNotFoundError:
        return None


def _processor() -> str:
    info = Path("/proc/cpuinfo")
    for line in info.read_text().splitlines() if info.exists() else ():
        if line.startswith("model name"):
            return line.partition(":")[2].strip()
    return platform.processor() or platform.machine()
