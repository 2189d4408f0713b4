import re
import shlex
from pathlib import Path

import nbformat
import pytest

from ortlab.__main__ import main

REPOSITORY = Path(__file__).parents[2]
NAMES = sorted(path.name for path in (REPOSITORY / "notebooks").glob("*.ipynb"))


def test_the_course_is_copied_with_its_data_and_never_over_the_users_work(tmp_path):
    assert main(["tutorials", str(tmp_path)]) == 0
    assert "1-quick-start.ipynb" in NAMES
    assert sorted(path.name for path in tmp_path.glob("notebooks/*.ipynb")) == NAMES
    assert (tmp_path / "data/digits.csv").read_bytes() == (REPOSITORY / "data/digits.csv").read_bytes()
    (tmp_path / "notebooks" / NAMES[0]).write_text("my notes")
    assert main(["tutorials", str(tmp_path)]) == 0
    assert (tmp_path / "notebooks" / NAMES[0]).read_text() == "my notes"
    assert main(["tutorials", str(tmp_path), "--force"]) == 0
    assert (tmp_path / "notebooks" / NAMES[0]).read_bytes() == (REPOSITORY / "notebooks" / NAMES[0]).read_bytes()


def test_the_printed_command_can_be_pasted(tmp_path, capsys):
    assert main(["tutorials", str(tmp_path / "my course")]) == 0
    assert shlex.split(capsys.readouterr().out)[-1] == str(tmp_path / "my course")


@pytest.mark.parametrize("name", NAMES)
def test_the_committed_notebook_reads_without_a_kernel(name):
    text = (REPOSITORY / "notebooks" / name).read_text(encoding="utf-8")
    assert len(text) < 1_200_000
    assert "image/png" in text
    assert "vnd.jupyter.widget" not in text and "ortlab_published" not in text
    assert not re.search(r"[\s\"'(]/(tmp|home|root|Users|work)/", text)
    assert all(cell.execution_count for cell in nbformat.reads(text, 4).cells if cell.cell_type == "code")


@pytest.mark.parametrize("name", NAMES)
def test_the_notebook_runs_without_a_warning(name, tmp_path):
    """The notebooks assert what their prose claims."""
    main(["tutorials", str(tmp_path)])
    executed = tmp_path / "executed.ipynb"
    assert main(["publish", str(tmp_path / "notebooks" / name), "--execute", "--timeout=600", f"-o{executed}"]) == 0
    outputs = [output for cell in nbformat.read(executed, 4).cells for output in cell.get("outputs", ())]
    assert [output.text for output in outputs if output.get("name") == "stderr"] == []
