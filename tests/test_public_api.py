import inspect
import subprocess
import sys
import tomllib
from itertools import product
from pathlib import Path

import pytest
from packaging.requirements import Requirement

import ortlab

SIGNATURES = {
    "wrap": "(model, *, recompute='off', fast=False, strict=False, gradients=None, provider=None)",
    "unwrap": "(wrapped)",
    "record": "(values=False, *, times=False)",
    "diff": "(before, after)",
    "watch": "(model, every=10, stop=True)",
    "report": "(wrapped)",
    "transitions": "(wrapped)",
    "plans": "(wrapped)",
    "set_recompute": "(wrapped, spec)",
    "export": "(model, path, args=(), kwargs=None, *, loss=None, optimizer=None, grad_norm=False, outputs=False, "
    "force=False)",
    "graph": "(wrapped, *, depth=None, module=None, color='engine')",
    "compare": "(model, args=(), kwargs=None, *, loss=None, step=None, settings=None, peers=(), sweep=None, train=0, "
    "rounds=None, repeats=None, memory=True, progress=True)",
    "panel": "(wrapped, *, loss=None)",
    "save_page": "(wrapped, path, *, comparison=True, netron=False, force=False)",
    "estimate": "(model, args=(), kwargs=None, *, optimizer=None, within=None, device=None, weights=None)",
    "doctor": "()",
}
CLASSES = ["Comparison", "OrtlabError", "OrtlabWarning", "StrictError"]


def test_the_public_names_are_these():
    assert ortlab.__all__ == sorted([*SIGNATURES, *CLASSES])
    assert dir(ortlab) == sorted([*ortlab.__all__, "__version__"])
    assert all(inspect.isclass(getattr(ortlab, name)) for name in CLASSES)
    with pytest.raises(AttributeError, match="no attribute 'warp'"):
        _ = ortlab.warp


@pytest.mark.parametrize("name", SIGNATURES)
def test_signature_is_frozen_and_the_docstring_has_an_example(name):
    function = getattr(ortlab, name)
    parameters = [p.replace(annotation=p.empty) for p in inspect.signature(function).parameters.values()]
    assert str(inspect.Signature(parameters)) == SIGNATURES[name]
    assert f"{name}(" in function.__doc__


def test_loading_the_extension_imports_nothing_heavy():
    script = """
import sys, IPython
shell = IPython.InteractiveShell.instance()
shell.run_line_magic("load_ext", "ortlab")
assert shell.find_magic("ort_wrap")
print(sorted({"torch", "onnx", "onnxruntime", "numpy", "matplotlib", "ipywidgets"} & sys.modules.keys()))
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "[]"


PLATFORMS = [("linux", "x86_64"), ("linux", "aarch64"), ("darwin", "arm64"), ("win32", "AMD64"), ("win32", "ARM64")]


@pytest.mark.parametrize(("python", "platform"), list(product(["3.11", "3.12", "3.13", "3.14"], PLATFORMS)))
def test_every_machine_gets_exactly_one_runtime(python, platform):
    project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
    machine = {"python_version": python, "sys_platform": platform[0], "platform_machine": platform[1]}
    runtimes = [need for need in map(Requirement, project["dependencies"]) if need.name.startswith("onnxruntime")]
    has_wheel = python in ("3.11", "3.12") and platform[1] not in ("aarch64", "ARM64")
    expected = "onnxruntime-training-cpu" if has_wheel else "onnxruntime"
    assert [need.name for need in runtimes if need.marker.evaluate(machine)] == [expected]
