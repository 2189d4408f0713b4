"""`ortlab.doctor`: puts pip's records and a trial of the engine together."""

import json
import os
import platform
import subprocess
import sys
from dataclasses import dataclass
from typing import Any

from ortlab import __version__
from ortlab._tools.views.document import Displayable, Document, Element, code_block, muted, paragraph, table

from . import packages, probe
from .packages import Problem

_TOLERANCE = 1e-5
_PROBE_SECONDS = 300


@dataclass(frozen=True, repr=False)
class Checkup(Displayable):
    """What `ortlab.doctor` found; it displays itself."""

    facts: dict[str, str]
    problems: tuple[Problem, ...]

    @property
    def ok(self) -> bool:
        return not self.problems

    def _document(self) -> Document:
        facts = table((), [(muted(name), fact) for name, fact in self.facts.items()])
        problems = [element for problem in self.problems for element in problem_elements(problem)]
        return Document("Doctor", "this installation", [facts, *(problems or [paragraph("No problems found.")])])


def problem_elements(problem: Problem) -> list[Element]:
    cure = [paragraph("To mend it, run this and restart any kernel:"), code_block(problem.command)]
    return [paragraph(f"Problem: {problem.cause}", is_problem=True), *(cure if problem.command else ())]


def doctor() -> Checkup:
    """Checks the installation, and names the command that mends each problem.

        print(ortlab.doctor())

    It trains a small model for one step in a child process, which takes a few seconds. The result has `.ok`,
    `.facts` and `.problems` (each with `.cause` and `.command`).
    """
    found, failure = self_check()
    torch_loads = "threads" in found
    runtime_loads = "has_training" in found
    problems = packages.requirement_problems()
    if problem := packages.runtime_problem(failure if torch_loads and not runtime_loads else None):
        problems.insert(0, problem)

    facts = versions()
    if found.get("has_training"):
        facts["gradients"] = "from ORT's gradient builder (the training engine)"
    elif runtime_loads:
        facts["gradients"] = "by PyTorch's formulas, run by ORT (this runtime has no gradient builder)"
    if torch_loads:
        threads = sys.modules["torch"].get_num_threads() if "torch" in sys.modules else found["threads"]
        facts["threads"] = f"{threads} of {found['cores']} cores; ORT follows torch.get_num_threads()"
    if in_ort := found.get("in_ort"):
        facts["runs in ORT"] = ", ".join(case for case, ran in in_ort.items() if ran) or "nothing"
        facts["stays in PyTorch"] = ", ".join(case for case, ran in in_ort.items() if not ran)

    if failure:
        facts["self-check"] = f"failed: {failure}"
        problems = problems or [Problem("The self-check failed, though the right packages are installed.")]
    else:
        facts["self-check"] = f"passed: a training step ran in ORT, within {found['error']:.0e} of PyTorch"
    return Checkup(facts, tuple(problems))


def versions() -> dict[str, str]:
    return {
        "ortlab": __version__,
        "Python": f"{platform.python_version()} on {platform.system()} {platform.machine()}",
        "torch": packages.version_of("torch") or "not installed",
        "engine": packages.engine_in_words() or "not installed",
    }


def self_check(*first_on_path: str) -> tuple[dict[str, Any], str | None]:
    """The probe's findings, and what went wrong, if anything."""
    # The child must find the packages that this process finds, wherever they were put on the path.
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, [*first_on_path, *sys.path]))}
    command = [sys.executable, "-m", probe.__name__]
    try:
        child = subprocess.run(
            command, env=environment, capture_output=True, text=True, errors="replace", timeout=_PROBE_SECONDS
        )
    except subprocess.TimeoutExpired:
        return {}, f"no answer in {_PROBE_SECONDS} s"
    found: dict[str, Any] = {}
    for line in child.stdout.splitlines():
        if line.startswith(probe.PREFIX):
            found |= json.loads(line.removeprefix(probe.PREFIX))
    if child.returncode < 0:
        return found, f"the process died of signal {-child.returncode}"
    if child.returncode:
        return found, child.stderr.strip().rpartition("\n")[2] or f"the process ended with status {child.returncode}"
    if "failure" in found:
        return found, found["failure"]
    if not found["ran_in_ort"]:
        return found, "the step stayed in PyTorch"
    error = found["error"]
    return found, None if error <= _TOLERANCE else f"the step differs from PyTorch's by {error:.1e}"
