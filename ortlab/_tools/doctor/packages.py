"""What pip's records say is wrong with the installed packages, and the commands that mend it."""

import sys
from dataclasses import dataclass
from importlib import metadata

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

TRAINING_BUILDS = ("onnxruntime-training-cpu", "onnxruntime-training")


@dataclass(frozen=True, slots=True)
class Problem:
    """One thing that is wrong with the installation."""

    cause: str
    command: str = ""  # a shell command that mends it


def requirements() -> dict[str, Requirement]:
    """What ortlab needs on this machine; nothing is known of a source folder that was never installed."""
    try:
        declared = map(Requirement, metadata.requires("ortlab") or ())
    except metadata.PackageNotFoundError:
        return {}
    return {need.name: need for need in declared if not need.marker or need.marker.evaluate({"extra": ""})}


def version_of(name: str) -> str | None:
    try:
        return metadata.version(name)
    except metadata.PackageNotFoundError:
        return None


def runtimes() -> dict[str, str]:
    """Name and version of each package that claims the `onnxruntime` folder which an import would find."""
    for folder in sys.path:
        named = {canonicalize_name(found.name or ""): found for found in metadata.distributions(path=[folder])}
        owners = {str(name): found.version for name, found in sorted(named.items()) if _is_runtime(name, found)}
        if owners:
            return owners
    return {}


def _is_runtime(name: str, distribution: metadata.Distribution) -> bool:
    # Not `.files`, which leaves out what has been deleted. onnxruntime-genai and the like have folders of their own.
    return name == "onnxruntime" or (
        name.startswith("onnxruntime") and "\nonnxruntime/capi/" in (distribution.read_text("RECORD") or "")
    )


def runtime_problem(installed: dict[str, str], import_error: str | None) -> Problem | None:
    training = [f"{name}=={installed[name]}" for name in TRAINING_BUILDS if name in installed]
    declared = [_pin(need) for name, need in requirements().items() if name.startswith("onnxruntime")]
    install = _pip("install", (training or declared or ["onnxruntime"])[0])
    # Uninstalling one of two deletes files of the other, so both go before one comes back.
    reinstall = f"{_pip('uninstall', '-y', *installed)} && {install}"
    if len(installed) > 1:
        return Problem(f"{' and '.join(installed)} share one folder, so one was installed over the other.", reinstall)
    if import_error and installed:
        return Problem(f"{next(iter(installed))} is installed but does not load: {import_error}", reinstall)
    if import_error:
        return Problem("No ONNX Runtime is installed.", install)
    return None


def requirement_problems() -> list[Problem]:
    """Any runtime will do, so this leaves that requirement to `runtime_problem`."""
    problems, missing = [], []
    for name, need in requirements().items():
        if name.startswith("onnxruntime"):
            continue
        version = version_of(name)
        if version is None:
            missing.append(need)
        elif not need.specifier.contains(version, prereleases=True):
            cause = f"{name} {version} is untested: ortlab needs {_pin(need)}."
            problems.append(Problem(cause, _pip("install", _pin(need))))
    if missing:
        names = ", ".join(need.name for need in missing)
        problems.append(Problem(f"Not installed: {names}.", _pip("install", *map(_pin, missing))))
    return problems


def _pin(requirement: Requirement) -> str:
    return f"{requirement.name}{requirement.specifier}"


def _pip(*words: str) -> str:
    # Double quotes mean the same in every shell, those of Windows included.
    command = sys.executable, "-m", "pip", *words
    return " ".join(f'"{word}"' if set(word) & set(" <>") else word for word in command)
