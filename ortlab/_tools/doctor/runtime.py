"""`ortlab runtime`: says which ONNX Runtime suits this machine, and swaps the installed one for another."""

import importlib
import site
import subprocess
import sys
import sysconfig
from collections.abc import Iterable
from contextlib import ExitStack
from importlib import metadata
from pathlib import Path
from tempfile import TemporaryDirectory
from types import ModuleType

from ortlab._base.errors import OrtlabError, first_line
from ortlab._base.processor import processor
from ortlab._tools.views.document import Document, Element, code_block, table

from . import packages
from .checkup import problem_elements, self_check
from .packages import current_runtime, engine_in_words

_CUDA_RELEASES = {"12": ">=1.23,<1.27", "13": ">=1.27"}  # of onnxruntime-gpu, by the CUDA that they were built for
_ON_A_GPU = 'A model on a GPU stays in PyTorch, unless the runtime is cuda and you wrap it with provider="cuda".'


def _torch() -> ModuleType:
    try:
        return importlib.import_module("torch")
    except ImportError as error:
        raise OrtlabError(f"torch does not load ({first_line(error)}); `ortlab doctor` says how to mend it") from None


def overview() -> Document:
    """The runtime that is installed, the one that would be quickest, and why."""
    cuda = _torch().cuda
    gpus = [cuda.get_device_name(index) for index in range(cuda.device_count() if cuda.is_available() else 0)]
    own = processor()
    current = current_runtime()
    if own.bfloat16 and own.runs_openvino:
        quickest = "openvino"
        verdict = "openvino, for models in bfloat16 or under autocast"
        reason = (
            f"OpenVINO multiplies with {own.bfloat16}, as PyTorch does. ORT's own kernels widen bfloat16 to float32."
        )
    else:
        quickest = current or packages.default_runtime()
        verdict = f"none is known to beat {quickest} here"
        reason = "OpenVINO runs only on Intel's processors, and gains only in bfloat16, with AMX or AVX512-BF16."
    facts = [
        ("installed", f"{current} ({engine_in_words()})" if current else engine_in_words() or "nothing"),
        ("processor", f"{own.name}, with {own.bfloat16 or 'neither AMX nor AVX512-BF16 in use'}"),
        ("CUDA devices", ", ".join(gpus) or "none that torch sees"),
        ("quickest", verdict),
    ]
    untimed = "Nothing was timed on this machine; ortlab.compare times your own model."
    elements: list[Element | str] = [table((), facts), reason, untimed, _ON_A_GPU]
    if problem := packages.runtime_problem(None if packages.builds() else "missing"):
        elements += problem_elements(problem)
    elif quickest != current:
        command = packages.python_command("ortlab", "runtime", quickest)
        elements += ["To swap, run this and restart any kernel:", code_block(command)]
    return Document("Runtime", sys.prefix, elements)


def swap(name: str) -> str:
    """Installs a runtime in place of the present one, and says what came of it.

    pip installs it into a folder of its own, where it has to pass the doctor's check. Only then do the two change
    places, by renaming. So the old one works until the new one does, and going back needs no network.
    """
    if name == "openvino" and not processor().runs_openvino:
        raise OrtlabError(f"OpenVINO runs only on Intel's processors, and this one is {processor().name}")
    wanted = _cuda_requirements() if name == "cuda" else packages.RUNTIMES[name]
    if current_runtime() == name and packages.are_met(wanted) and not self_check()[1]:
        return f"The runtime is {name} already ({engine_in_words()}), and it works."
    if not any(metadata.distributions(name="pip")):  # looking for the module would switch off a hook of setuptools
        raise OrtlabError(f"this environment has no pip; add it with: {packages.python_command('ensurepip')}")
    folder = _site_folder()
    with TemporaryDirectory(prefix=".ortlab-runtime-", dir=folder) as temporary:
        new = Path(temporary, "new")
        _pip_install(wanted, "--no-deps", "--only-binary=:all:", "--ignore-installed", f"--target={new}")
        if needs := [str(need) for each in metadata.distributions(path=[str(new)]) for need in packages.needs(each)]:
            _pip_install(needs, "--quiet")
        print("Checking a training step on the new runtime...", flush=True)
        if failure := self_check(str(new))[1]:
            raise OrtlabError(f"{name} does not work here ({failure}), so the runtime was left as it was")
        for records in new.glob("*.dist-info"):
            (records / "INSTALLER").write_text(packages.INSTALLER)
        moves = [(path, Path(temporary, path.name)) for path in _runtime_paths(folder)]
        _move_all(moves + [(path, folder / path.name) for path in _runtime_paths(new)])
    importlib.invalidate_caches()
    outcome = f"The runtime is now {current_runtime()} ({engine_in_words()}). Restart any kernel that has used ortlab."
    return f"{outcome}\n{_ON_A_GPU}" if name == "cuda" else outcome


def _cuda_requirements() -> list[str]:
    torch = _torch()
    if releases := _CUDA_RELEASES.get((torch.version.cuda or "").partition(".")[0]):
        return [f"onnxruntime-gpu{releases}"]
    built_for = f"CUDA {torch.version.cuda}" if torch.version.cuda else "no CUDA"
    raise OrtlabError(f"cuda needs a torch for CUDA {' or '.join(_CUDA_RELEASES)}; {torch.__version__} has {built_for}")


def _site_folder() -> Path:
    """Where this environment keeps its runtime. One that it borrows from another environment is never touched."""
    present = next((Path(str(each.locate_file(""))).resolve() for each in packages.builds().values()), None)
    is_users = sys.prefix == sys.base_prefix and present == Path(site.getusersitepackages()).resolve()
    folder = Path(site.getusersitepackages() if is_users else sysconfig.get_path("platlib")).resolve()
    searched = (Path(each).resolve() for each in sys.path)
    if present != folder and next((each for each in searched if each in (present, folder)), folder) != folder:
        raise OrtlabError(f"the runtime in {present} would hide a new one in {folder}; take it off Python's path")
    return folder


def _pip_install(wanted: list[str], *options: str) -> None:
    if subprocess.run([sys.executable, "-m", "pip", "install", *options, *wanted]).returncode:
        raise OrtlabError(f"pip could not install {' and '.join(wanted)}, so the runtime was left as it was")


def _runtime_paths(folder: Path) -> list[Path]:
    """The folders of every build and of the plugin, with pip's records of them."""
    names = ["onnxruntime", *(each.replace("-", "_") for each in (*packages.builds([str(folder)]), packages.PLUGIN))]
    patterns = {name + suffix for name in names for suffix in ("", ".libs", "-*-info")}
    return sorted(path for pattern in patterns for path in folder.glob(pattern))


def _move_all(moves: Iterable[tuple[Path, Path]]) -> None:
    """All or none. Each undo is noted before its move, since a Ctrl-C may come between the two."""
    with ExitStack() as undo:
        for source, target in moves:
            undo.callback(_move_back, source, target)
            source.rename(target)
        undo.pop_all()


def _move_back(source: Path, target: Path) -> None:
    if not source.exists():
        target.rename(source)
