"""Installs the newest and the lowest releases that pyproject.toml accepts, each set in a folder to put on PYTHONPATH.

Both have mainline onnxruntime, which cannot share an environment with the training build.
"""

import subprocess
import sys
import tomllib
from pathlib import Path

from packaging.requirements import Requirement

ROOT = Path(__file__).parents[1]


def install(folder, requirements, resolution):
    target = ROOT / ".venv" / folder
    options = ["--quiet", "--python", sys.executable, "--target", target, "--resolution", resolution]
    subprocess.run([sys.executable, "-m", "uv", "pip", "install", *options, *requirements], check=True)


def main():
    declared = map(Requirement, tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"])
    ranges = {each.name: f"{each.name}{each.specifier}" for each in declared if "training" not in each.name}
    install("newest", [ranges["torch"], ranges["onnxruntime"]], "highest")
    install("lowest", ranges.values(), "lowest-direct")


if __name__ == "__main__":
    main()
