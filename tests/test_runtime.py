"""`ortlab runtime`, with the real pip, tiny wheels and no network."""

import os
import sys
import sysconfig
import zipfile
from importlib import metadata
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from ortlab.__main__ import main
from ortlab._tools.doctor import checkup, packages, probe, runtime
from tests.support import set_processor

# A tiny runtime can only be imported, so this stands in for the doctor's training step.
PROBE = f"""import onnxruntime; print('{probe.PREFIX}{{"ran_in_ort": true, "error": 0}}')"""


def wheel(folder, name, version, source="", needs=""):
    stem = name.replace("-", "_")
    info = f"{stem}-{version}.dist-info"
    package = stem if name == packages.PLUGIN else "onnxruntime"
    files = {
        f"{package}/__init__.py": source,
        f"{package}/capi/{stem}.py": "",
        f"{info}/METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n{needs}",
        f"{info}/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
    }
    files[f"{info}/RECORD"] = "".join(f"{path},,\n" for path in [f"{info}/RECORD", *files])
    path = folder / f"{stem}-{version}-py3-none-any.whl"
    with zipfile.ZipFile(path, "w") as archive:
        for each in files.items():
            archive.writestr(*each)
    return path


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


@pytest.fixture
def wheels(tmp_path, monkeypatch):
    """All that pip can find."""
    (tmp_path / "wheels").mkdir()
    monkeypatch.setenv("PIP_CONFIG_FILE", os.devnull)
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    monkeypatch.setenv("PIP_FIND_LINKS", str(tmp_path / "wheels"))
    return tmp_path / "wheels"


@pytest.fixture
def site(tmp_path, wheels, monkeypatch):
    """The packages of an environment that has the training build."""
    site = tmp_path / "site"
    zipfile.ZipFile(wheel(wheels, packages.TRAINING_BUILD, "1.19.2")).extractall(site)
    (site / "tiny_probe.py").write_text(PROBE)
    others = [each for each in sys.path if not list(metadata.distributions(name=packages.PLUGIN, path=[each]))]
    monkeypatch.setattr(sys, "path", [str(site), *others])
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")
    monkeypatch.setattr(checkup, "probe", SimpleNamespace(__name__="tiny_probe", PREFIX=probe.PREFIX))
    monkeypatch.setattr(runtime, "sysconfig", SimpleNamespace(get_path=lambda _: str(site)))
    set_processor(monkeypatch, cpu_name="Intel Xeon")
    return site


def test_a_swap_leaves_only_the_new_runtime_and_outlasts_another_install(site, wheels, capsys):
    wheel(wheels, "onnxruntime", "1.30.0")
    wheel(wheels, packages.PLUGIN, "1.8.1")
    assert main(["runtime", "openvino"]) == 0
    assert packages.runtime_versions() == {"onnxruntime": "1.30.0", packages.PLUGIN: "1.8.1"}
    assert [path.name for path in site.glob("onnxruntime/capi/*.py")] == ["onnxruntime.py"]
    assert main(["runtime", "openvino"]) == 0 and "openvino already" in capsys.readouterr().out

    zipfile.ZipFile(next(wheels.glob("*training*"))).extractall(site)  # as `pip install .` would
    assert packages.runtime_problem(None).command.endswith("ortlab runtime openvino")
    assert main(["runtime", "training"]) == 0
    assert {path.name.partition("-")[0] for path in site.iterdir()} == {
        "onnxruntime",
        "onnxruntime_training_cpu",
        "tiny_probe.py",
    }
    assert [path.name for path in site.glob("onnxruntime/capi/*.py")] == ["onnxruntime_training_cpu.py"]


@pytest.mark.parametrize(
    ("name", "made", "message"),
    [
        ("openvino", {}, "pip could not install onnxruntime>=1.23 and onnxruntime-ep-openvino"),
        ("mainline", {"needs": "Requires-Dist: no-such-package\n"}, "pip could not install no-such-package"),
        ("mainline", {"source": "raise ImportError('no libm')"}, "mainline does not work here (ImportError: no libm)"),
    ],
)
def test_a_failed_swap_changes_nothing(site, wheels, capsys, name, made, message):
    wheel(wheels, "onnxruntime", "1.30.0", **made)
    before = contents(site)
    assert main(["runtime", name]) == 1
    assert message in capsys.readouterr().err and contents(site) == before


def test_ctrl_c_while_the_two_change_places_changes_nothing(site, wheels, monkeypatch):
    def rename(source, target):
        source.replace(target)
        if source.parent.name == "new":
            raise KeyboardInterrupt

    wheel(wheels, "onnxruntime", "1.30.0")
    before = contents(site)
    monkeypatch.setattr(Path, "rename", rename)
    assert main(["runtime", "mainline"]) == 130 and contents(site) == before


def test_what_cannot_work_is_refused_before_pip_runs(site, monkeypatch, capsys):
    monkeypatch.setattr(runtime, "subprocess", None)
    with pytest.raises(SystemExit):
        main(["runtime", "tpu"])
    assert "invalid choice: 'tpu'" in capsys.readouterr().err
    monkeypatch.setattr(torch.version, "cuda", None)
    assert main(["runtime", "cuda"]) == 1 and "has no CUDA" in capsys.readouterr().err
    monkeypatch.setattr(runtime, "sysconfig", sysconfig)
    assert main(["runtime", "mainline"]) == 1 and f"the runtime in {site} would hide" in capsys.readouterr().err
    monkeypatch.setattr(sys, "path", [str(site)])  # where there is no pip
    assert main(["runtime", "mainline"]) == 1 and "-m ensurepip" in capsys.readouterr().err


def test_cuda_matches_torch(site, wheels, monkeypatch):
    for version in "1.26.0", "1.32.0":
        wheel(wheels, "onnxruntime-gpu", version)
    for cuda, version in ("12.8", "1.26.0"), ("13.0", "1.32.0"):
        monkeypatch.setattr(torch.version, "cuda", cuda)
        assert main(["runtime", "cuda"]) == 0 and packages.runtime_versions() == {"onnxruntime-gpu": version}


@pytest.mark.parametrize(
    ("flag", "limit", "is_advised"),
    [("amx_bf16", "", True), ("avx512_bf16", "ALL", True), ("amx_bf16", "AVX2", False), ("avx2", "", False)],
)
def test_openvino_is_advised_where_bfloat16_instructions_are_in_use(site, monkeypatch, capsys, flag, limit, is_advised):
    monkeypatch.setenv("ONEDNN_MAX_CPU_ISA", limit)
    set_processor(monkeypatch, **{"amx_bf16": False, "avx512_bf16": False, flag: True})
    assert main(["runtime"]) == 0
    said = capsys.readouterr().out
    assert "training (onnxruntime-training-cpu 1.19.2)" in said and 'provider="cuda"' in said
    assert ("ortlab runtime openvino" in said) == is_advised


def test_openvino_is_neither_advised_nor_installed_on_another_makers_processor(site, monkeypatch, capsys):
    monkeypatch.setenv("ONEDNN_MAX_CPU_ISA", "ALL")
    set_processor(monkeypatch, cpu_name="AMD EPYC", avx512_bf16=True)
    assert main(["runtime"]) == 0 and "ortlab runtime openvino" not in capsys.readouterr().out
    assert main(["runtime", "openvino"]) != 0 and "only on Intel's processors" in capsys.readouterr().err
    assert packages.current_runtime() == "training"
