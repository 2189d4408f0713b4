"""The table of patches. ORTLAB_LONG_HUNTS=1 also shows that each is needed, on the torch that is installed."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import ortlab
from ortlab._capture.dynamo.patches import savings, table
from ortlab._capture.state import state_of
from tests.parity.harness import Sandwich, rows

ROOT = Path(__file__).parents[2]
FILES = {
    name: path
    for path in ROOT.glob("tests/**/test_*.py")
    for name in re.findall(r"(?m)^def (test_\w+)", path.read_text("utf-8"))
}
WITHOUT = """
import sys, pytest
from ortlab._capture.dynamo.patches import table
table.PATCHES = [each for each in table.PATCHES if each.function.__name__ != sys.argv[1]]
sys.exit(pytest.main(["-xq", "--tb=line", sys.argv[2]]))
"""


def test_each_patch_gives_a_reason_and_names_a_test():
    assert [patch for patch in table.PATCHES if not patch.function.__doc__] == []
    assert [patch.test for patch in table.PATCHES if patch.test not in FILES] == []


if os.environ.get("ORTLAB_LONG_HUNTS") == "1":
    APPLIED = {patch for _, _, patch in table.in_this_release()}
    NEEDED = [each for each in table.PATCHES if each in APPLIED and each.function.__module__ != savings.__name__]

    @pytest.mark.parametrize("patch", NEEDED, ids=lambda patch: patch.function.__name__)
    def test_its_test_fails_without_it(patch):
        command = [sys.executable, "-c", WITHOUT, patch.function.__name__, f"{FILES[patch.test]}::{patch.test}"]
        assert subprocess.run(command, cwd=ROOT, check=False).returncode in (pytest.ExitCode.TESTS_FAILED, -6, -11)


def hooked(self, h):
    self.top.bias.register_hook(torch.neg)
    return h


@pytest.mark.parametrize(
    ("filling", "words"), [(hooked, "a tensor hook"), (lambda self, h: torch.func.vmap(torch.sin)(h), "a transform")]
)
def test_a_break_is_named(filling, words):
    wrapped = ortlab.wrap(Sandwich(filling))
    wrapped(rows())
    assert any(words in reason for reason in state_of(wrapped).tracer.gaps.reasons.values())
