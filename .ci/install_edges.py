"""Installs the newest and the lowest releases that pyproject.toml accepts, and the runtimes of OpenVINO and CUDA.

Each set goes into a folder to put on PYTHONPATH, since no other onnxruntime can share one with the training build.
"""

import subprocess
import sys
import tomllib
from pathlib import Path

from packaging.requirements import Requirement

ROOT = Path(__file__).parents[1]


def install(folder, requirements, *choices):
    target = ROOT / ".venv" / folder
    options = ["--quiet", "--python", sys.executable, "--target", target, *choices]
    subprocess.run([sys.executable, "-m", "uv", "pip", "install", *options, *requirements], check=True)


def main():
    declared = map(Requirement, tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"])
    ranges = {each.name: f"{each.name}{each.specifier}" for each in declared if "training" not in each.name}
    install("newest", [ranges["torch"], ranges["onnxruntime"]], "--resolution=highest")
    install("lowest", ranges.values(), "--resolution=lowest-direct")
    install("openvino", ["onnxruntime", "onnxruntime-ep-openvino"], "--no-deps")
    # The dry run needs only the headers of NVIDIA's two.
    install("cuda", ["onnxruntime-gpu", "nvidia-cuda-runtime==13.*", "nvidia-cuda-crt==13.*"], "--no-deps")


if __name__ == "__main__":
    main()
