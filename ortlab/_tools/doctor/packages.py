"""What pip's records say is wrong with the installed packages, and the commands that mend it."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass
from importlib import metadata

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

TRAINING_BUILD = "onnxruntime-training-cpu"
PLUGIN = "onnxruntime-ep-openvino"
INSTALLER = "ortlab"  # in pip's records of the packages that `ortlab runtime` put there
# Each runtime by its name in `ortlab runtime`, and what pip installs for it.
RUNTIMES = {
    "training": [f"{TRAINING_BUILD}==1.19.2"],
    "mainline": ["onnxruntime>=1.23"],
    "openvino": ["onnxruntime>=1.23", f"{PLUGIN}>=1.8.1"],
    "cuda": ["onnxruntime-gpu>=1.23"],
}


@dataclass(frozen=True, slots=True)
class Problem:
    """One thing that is wrong with the installation."""

    cause: str
    command: str = ""  # a shell command that mends it


def requirements() -> dict[str, Requirement]:
    """What ortlab needs on this machine; nothing is known of a source folder that was never installed."""
    found = next(iter(metadata.distributions(name="ortlab")), None)
    return {need.name: need for need in needs(found)} if found else {}


def needs(distribution: metadata.Distribution) -> list[Requirement]:
    declared = map(Requirement, distribution.requires or ())
    return [need for need in declared if not need.marker or need.marker.evaluate({"extra": ""})]


def are_met(wanted: Sequence[str]) -> bool:
    return all((version_of(need.name) or "0") in need.specifier for need in map(Requirement, wanted))


def version_of(name: str) -> str | None:
    try:
        return metadata.version(name)
    except metadata.PackageNotFoundError:
        return None


def builds(path: Sequence[str] | None = None) -> dict[str, metadata.Distribution]:
    """Each package that claims the `onnxruntime` folder which an import would find, by its name."""
    for folder in path or sys.path:
        owners = {}
        for found in metadata.distributions(path=[folder]):
            name = str(canonicalize_name(found.name or ""))
            # Not `.files`, which leaves out what has been deleted. onnxruntime-genai has a folder of its own.
            record = (found.read_text("RECORD") or "") if name.startswith("onnxruntime") else ""
            if name == "onnxruntime" or "\nonnxruntime/capi/" in record:
                owners[name] = found
        if owners:
            return dict(sorted(owners.items()))
    return {}


def runtime_versions() -> dict[str, str]:
    plugin = version_of(PLUGIN)
    return {name: found.version for name, found in builds().items()} | ({PLUGIN: plugin} if plugin else {})


def engine_in_words() -> str:
    return ", ".join(f"{name} {version}" for name, version in runtime_versions().items())


def _runtime_of(build: str) -> str | None:
    """What `ortlab runtime` calls this package here, if it is one that the command installs."""
    if build == "onnxruntime":
        return "openvino" if version_of(PLUGIN) else "mainline"
    return {TRAINING_BUILD: "training", "onnxruntime-gpu": "cuda"}.get(build)


def default_runtime() -> str:
    return "training" if TRAINING_BUILD in requirements() else "mainline"


def current_runtime() -> str | None:
    names = list(builds())
    return _runtime_of(names[0]) if len(names) == 1 else None


def chosen_runtime() -> str | None:
    """The one that `ortlab runtime` installed. Its records outlast another build that pip puts over it."""
    chosen = (name for name, found in builds().items() if found.read_text("INSTALLER") == INSTALLER)
    return next(map(_runtime_of, chosen), None)


def runtime_problem(import_error: str | None) -> Problem | None:
    names = list(builds())
    command = python_command("ortlab", "runtime", chosen_runtime() or current_runtime() or default_runtime())
    if len(names) > 1:
        return Problem(f"{' and '.join(names)} share one folder, so one was installed over the other.", command)
    if import_error and names:
        return Problem(f"{names[0]} is installed but does not load: {import_error}", command)
    return Problem("No ONNX Runtime is installed.", command) if import_error else None


def requirement_problems() -> list[Problem]:
    """Any runtime will do, so this leaves that requirement to `runtime_problem`."""
    problems = []
    missing = {}
    for name, need in requirements().items():
        if name.startswith("onnxruntime"):
            continue
        pin = f"{name}{need.specifier}"
        if (version := version_of(name)) is None:
            missing[name] = pin
        elif not need.specifier.contains(version, prereleases=True):
            cause = f"{name} {version} is untested: ortlab needs {pin}."
            problems.append(Problem(cause, python_command("pip", "install", pin)))
    if missing:
        command = python_command("pip", "install", *missing.values())
        problems.append(Problem(f"Not installed: {', '.join(missing)}.", command))
    return problems


def python_command(*words: str) -> str:
    # Double quotes mean the same in every shell, those of Windows included.
    command = sys.executable, "-m", *words
    return " ".join(f'"{word}"' if set(word) & set(" <>") else word for word in command)
