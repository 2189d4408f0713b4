import sys

import pytest

import ortlab
from ortlab.__main__ import main
from ortlab._tools.doctor import packages

PIP = f"{sys.executable} -m pip"
SWAP = f"{sys.executable} -m ortlab runtime"


@pytest.fixture
def site(tmp_path, monkeypatch):
    """A folder of packages that comes before the real ones."""
    monkeypatch.syspath_prepend(tmp_path)
    return tmp_path


def record(site, name, version, folder="onnxruntime/capi"):
    info = site / f"{name.replace('-', '_')}-{version}.dist-info"
    info.mkdir()
    (info / "METADATA").write_text(f"Name: {name}\nVersion: {version}\n")
    (info / "RECORD").write_text(f"{info.name}/METADATA,,\n{folder}/__init__.py,,\n")


def test_a_sound_installation_passes(capsys):
    assert main(["doctor"]) == 0
    lines = dict(line.split("  ", 1) for line in capsys.readouterr().out.splitlines() if "  " in line)
    assert lines["runs in ORT"].strip() == "float32 on cpu, bfloat16 on cpu, float16 on cpu, autocast on cpu"
    assert "float64 on cpu" in lines["stays in PyTorch"]
    assert lines["self-check"].strip().startswith("passed")


def test_it_outlives_an_engine_that_kills_the_process(site):
    record(site, "onnxruntime-training-cpu", "1.19.2")
    (site / "onnxruntime.py").write_text("import os; os._exit(3)")
    checkup = ortlab.doctor()
    assert not checkup.ok
    assert checkup.facts["self-check"].startswith("failed")
    mend = f"{SWAP} training"
    assert [problem.command for problem in checkup.problems] == [mend]
    assert mend in str(checkup)


@pytest.mark.parametrize("installer", ["pip", "ortlab"])
def test_of_two_builds_the_chosen_one_comes_back_or_else_the_default(site, installer):
    record(site, "onnxruntime-training-cpu", "1.19.2")
    record(site, "onnxruntime-gpu", "1.23.0")
    (site / "onnxruntime_gpu-1.23.0.dist-info" / "INSTALLER").write_text(installer)
    expected = "cuda" if installer == "ortlab" else packages.default_runtime()
    assert packages.runtime_problem(None).command == f"{SWAP} {expected}"


def test_one_runtime_of_any_kind_is_no_problem(site):
    record(site, "onnxruntime-gpu", "1.23.0")
    record(site, "onnxruntime-genai", "0.9.0", folder="onnxruntime_genai")
    assert list(packages.builds()) == ["onnxruntime-gpu"]
    assert packages.runtime_problem(None) is None


def test_a_missing_engine_gets_the_one_declared_for_this_machine(monkeypatch):
    (declared,) = (need for name, need in packages.requirements().items() if name.startswith("onnxruntime"))
    monkeypatch.setattr(packages, "builds", dict)
    name = packages.runtime_problem("No module named 'onnxruntime'").command.removeprefix(f"{SWAP} ")
    assert packages.RUNTIMES[name] == [f"{declared.name}{declared.specifier}"]


@pytest.mark.parametrize("version", ["2.3.1", "3.0.0+cpu"])
def test_an_untested_torch_gets_the_tested_range(site, version):
    record(site, "torch", version, folder="torch")
    (problem,) = packages.requirement_problems()
    assert f"torch {version} is untested" in problem.cause
    assert problem.command == f'{PIP} install "torch{packages.requirements()["torch"].specifier}"'
