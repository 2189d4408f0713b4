import base64
import json
import os
import subprocess
import sys

import nbformat
import pytest
from nbconvert import HTMLExporter
from nbformat.v4 import new_code_cell, new_markdown_cell, new_notebook, new_output

from ortlab.__main__ import main

PIXEL = "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mP8z8BQDwAEhQGAhKmMIQAAAABJRU5ErkJggg=="
VIEW = "application/vnd.jupyter.widget-view+json"
WIDGET = {VIEW: {"model_id": "1"}, "image/svg+xml": "<svg/>", "image/png": PIXEL, "text/plain": "a graph"}


@pytest.fixture
def source(tmp_path):
    cells = [new_markdown_cell("# Größe"), new_code_cell("graph", outputs=[new_output("display_data", WIDGET)])]
    return write(tmp_path / "my work.ipynb", *cells)


def write(path, *cells, **metadata):
    nbformat.write(new_notebook(cells=list(cells), metadata=metadata), path)
    return path


def publish(*words):
    return main(["publish", *map(str, words)])


def test_a_notebook_keeps_the_png_of_a_widget(source, tmp_path):
    before = source.read_bytes()
    assert publish(source, "-o", tmp_path / "out.ipynb") == 0
    (output,) = nbformat.read(tmp_path / "out.ipynb", 4).cells[1].outputs
    assert output.data == {"image/png": PIXEL, "text/plain": "a graph"}
    assert source.read_bytes() == before


def test_the_default_is_one_page_that_fetches_nothing(source, capsys):
    assert publish(source) == 0
    page = source.with_suffix(".html").read_text(encoding="utf-8")
    assert "Größe" in page
    assert "data:image/svg+xml" in page
    assert not any(word in page for word in ("<script", "<link", 'src="http', "url(http"))
    assert capsys.readouterr().err == ""


def test_it_says_what_a_reader_will_miss(tmp_path, capsys):
    source = write(tmp_path / "a.ipynb", new_markdown_cell("![plot](gone.png)"), new_code_cell("1"))
    assert publish(source) == 0
    notes = capsys.readouterr().err
    assert "gone.png is not inside the page" in notes
    assert "--execute" in notes


def test_execution_runs_in_the_folder_and_freezes_other_widgets(tmp_path):
    (tmp_path / "beside.txt").write_text("found")
    code = """
import ipywidgets as w
out = w.Output()
display(w.VBox([w.IntSlider(7, description="depth"), w.Password("secret"), out]))
display(w.Tab([w.Label("hidden"), w.Button(description="Go")], titles=["one", "two"], selected_index=1))
with out: print(open("beside.txt").read())
"""
    assert publish(write(tmp_path / "a.ipynb", new_code_cell(code)), "--execute", "-o", tmp_path / "b.ipynb") == 0
    published = nbformat.read(tmp_path / "b.ipynb", 4)
    shown = [output.get("text") or output.data["text/plain"] for output in published.cells[0].outputs]
    assert shown == ["depth: 7", "found\n", "one | two", "[Go]"]
    assert "widgets" not in published.metadata


@pytest.mark.parametrize(
    ("code", "cause"),
    [
        ("1 / 0", "failed: ZeroDivisionError"),
        ("import os; os._exit(1)", "kernel died"),
        ("import time; time.sleep(60)", "more than 3 s"),
    ],
)
def test_a_failing_cell_is_named_and_the_earlier_copy_stays(tmp_path, capsys, code, cause):
    source = write(tmp_path / "a.ipynb", new_markdown_cell("title"), new_code_cell(code))
    source.with_suffix(".html").write_text("earlier")
    assert publish(source, "-o", source.with_suffix(".html"), "--force", "--execute", "--timeout", 3) == 1
    error = capsys.readouterr().err
    assert cause in error
    assert "cell 2" in error
    assert source.with_suffix(".html").read_text() == "earlier"


def test_a_kernel_that_does_not_start_is_reported_without_a_traceback(tmp_path):
    (folder := tmp_path / "kernels" / "broken").mkdir(parents=True)
    (folder / "kernel.json").write_text(json.dumps({"argv": [sys.executable, "-c", "pass"], "display_name": "broken"}))
    source = write(tmp_path / "a.ipynb", new_code_cell("1"), kernelspec={"name": "broken", "display_name": "broken"})
    command = [sys.executable, "-m", "ortlab", "publish", source, "--execute"]  # nbclient also acts as Python exits
    done = subprocess.run(command, env=os.environ | {"JUPYTER_PATH": str(tmp_path)}, capture_output=True, text=True)
    assert done.returncode == 1 and "does not start" in done.stderr
    assert "Traceback" not in done.stderr


def test_the_input_is_never_overwritten_under_any_name(source, tmp_path, capsys):
    before = source.read_bytes()
    (tmp_path / "link.ipynb").symlink_to(source)
    for name in source, tmp_path / "link.ipynb":
        assert publish(source, "-o", name, "--force") == 1
        assert "never overwritten" in capsys.readouterr().err
    assert source.read_bytes() == before


@pytest.mark.parametrize("name", ["out.pdf", "missing/out.html"])
def test_a_bad_destination_is_refused(source, tmp_path, capsys, name):
    assert publish(source, "-o", tmp_path / name) == 1
    assert "cannot write" in capsys.readouterr().err


def test_nbconverts_page_is_replaced_only_by_force(source, capsys):
    page = source.with_suffix(".html")
    page.write_text(theirs := HTMLExporter().from_filename(str(source))[0], encoding="utf-8")
    assert publish(source) == publish(source, "-o", page) == 1
    assert "--force" in capsys.readouterr().err and page.read_text(encoding="utf-8") == theirs
    assert publish(source, "--force") == publish(source) == 0


def test_a_source_notebook_is_refused_before_any_cell_runs(source, tmp_path, capsys):
    running = write(tmp_path / "running.ipynb", new_code_cell("open('ran', 'w')"))
    before = source.read_bytes()
    assert publish(running, "--execute", "-o", source) == 1
    assert "my work.ipynb: it exists" in capsys.readouterr().err
    assert source.read_bytes() == before and not (tmp_path / "ran").exists()


def test_a_published_notebook_that_was_worked_in_is_a_source(source, tmp_path):
    copy = tmp_path / "copy.ipynb"
    assert publish(source, "-o", copy) == publish(source, "-o", copy) == 0
    copy.write_text(copy.read_text(encoding="utf-8").replace("Größe", "my notes"), encoding="utf-8")
    assert publish(source, "-o", copy) == 1
    assert "my notes" in copy.read_text(encoding="utf-8")


@pytest.mark.parametrize("name", ["out.html", "out.ipynb"])
def test_widget_state_that_a_release_hid_in_a_notebook_is_not_published(tmp_path, name):
    hidden = {"ortlab_widget_state_1": {"1": {"model_name": "TextModel", "state": {"value": "sk-typed"}}}}
    field = new_output("display_data", {VIEW: {"model_id": "1"}, "text/plain": "Text(value='')"})
    cell = new_code_cell("field", outputs=[field, new_output("display_data", {}, metadata=hidden)])
    assert publish(write(tmp_path / "a.ipynb", cell), "-o", tmp_path / name) == 0
    published = (tmp_path / name).read_text(encoding="utf-8")
    assert "state was not saved" in published and "sk-typed" not in published


def test_a_folder_is_refused(capsys):
    assert publish(".") == 1
    assert "is a folder" in capsys.readouterr().err


def test_formulas_are_typeset_and_their_text_stays_text(tmp_path, capsys):
    lines = [
        r"$\newcommand{\R}{\mathbb{R}}$ $x \in \R$ costs \$5, `$code$`, $\text{<eos>}$, $\nonsense$ and $\frac{1}$.",
        r"$\require{nothing}$ $\href{javascript:alert(1)}{x}$",
        r"\begin{align} a &= b \\ c &= d \end{align}",
    ]
    latex = new_output("display_data", {"text/latex": r"$\sqrt{2}$", "text/plain": "sqrt(2)"})
    source = write(tmp_path / "a.ipynb", new_markdown_cell("\n\n".join(lines)), new_code_cell("2", outputs=[latex]))
    assert publish(source) == 0
    body = source.with_suffix(".html").read_text(encoding="utf-8").partition("<main>")[2]
    for part in ">R</mi>", "double-struck", "costs <span>$</span>5", "<code>$code$</code>", "&lt;eos&gt;", "<msqrt>":
        assert part in body
    assert "<mtable" in body and "javascript:" not in body and "<script" not in body
    notes = capsys.readouterr().err.splitlines()
    assert len(notes) == 3 and r"\nonsense is not known" in notes[0]
    assert r"\frac{1}: Missing argument" in notes[1] and r"\require{nothing}" in notes[2]


def test_formulas_in_headings_and_html_outputs_and_bold_letters(tmp_path):
    markup = r"<style>a$b$ {}</style><th>$\alpha$</th><td>$5</td><td>$6</td>"
    table = new_code_cell("table", outputs=[new_output("display_data", {"text/html": markup})])
    source = write(tmp_path / "a.ipynb", new_markdown_cell(r"# On $x_1$ and $\boldsymbol{\mu}$"), table)
    assert publish(source) == 0
    body = source.with_suffix(".html").read_text(encoding="utf-8").partition("<main>")[2]
    for part in "<msub>", '"bold-italic">μ', "<mi>α</mi>", "a$b$", "<td>$5</td><td>$6</td>":
        assert part in body


def test_a_link_to_a_file_beside_the_notebook_gets_a_note(tmp_path, capsys):
    links = "[next](2-next.ipynb#top) <a href='../data/a.csv'>data</a> [up](#top) [web](https://example.org) `[no](b)`"
    assert publish(write(tmp_path / "a.ipynb", new_markdown_cell(links))) == 0
    first, second = capsys.readouterr().err.splitlines()
    assert "link to 2-next.ipynb " in first and "link to ../data/a.csv " in second


@pytest.mark.parametrize("name", ["out.html", "out.ipynb"])
def test_widget_state_as_colab_saves_it(tmp_path, capsys, name):
    printed = {"output_type": "stream", "stream": "stdout", "text": ["epoch 1\n", "epoch 2\n"]}
    table = {"output_type": "display_data", "metadata": {}, "data": {"text/html": ["<b>best", " so far</b>"]}}
    models = {
        "1": {"model_name": "VBoxModel", "state": {"children": ["IPY_MODEL_2", "IPY_MODEL_3"]}},
        "2": {"model_name": "IntSliderModel", "state": {"description": "depth", "value": 37}},
        "3": {"model_name": "OutputModel", "state": {"outputs": [printed, table]}},
    }
    box = new_code_cell("box", outputs=[new_output("display_data", {VIEW: {"model_id": "1"}, "text/plain": "VBox()"})])
    source = write(tmp_path / "a.ipynb", box, widgets={"application/vnd.jupyter.widget-state+json": models})
    assert publish(source, "-o", tmp_path / name) == 0
    published = (tmp_path / name).read_text(encoding="utf-8")
    assert all(part in published for part in ("depth: ", " 37<", "epoch 1", "epoch 2", "<b>best so far</b>"))
    assert capsys.readouterr().err == ""


def test_an_unsaved_widget_keeps_its_own_words_but_not_its_first_values(tmp_path):
    texts = "Best trial: 0.93", "Text(value='sk-first')"
    outputs = [new_output("display_data", {VIEW: {"model_id": "1"}, "text/plain": text}) for text in texts]
    assert publish(write(tmp_path / "a.ipynb", new_code_cell("study", outputs=outputs))) == 0
    page = (tmp_path / "a.html").read_text(encoding="utf-8")
    assert "Best trial: 0.93" in page and "sk-first" not in page and page.count("state was not saved") == 2


@pytest.mark.parametrize("name", ["out.html", "out.ipynb"])
def test_local_images_travel_with_the_copy(tmp_path, name):
    (tmp_path / "my plot.png").write_bytes(base64.b64decode(PIXEL))
    (tmp_path / "lesson").mkdir()
    forms = "![a](../my%20plot.png) ![b](<../my plot.png> 'title') <img src='../my plot.png'> `![c](../my%20plot.png)`"
    assert publish(write(tmp_path / "lesson/a.ipynb", new_markdown_cell(forms)), "-o", tmp_path / name) == 0
    assert (tmp_path / name).read_text(encoding="utf-8").count(PIXEL) == 3


def test_a_progress_bar_without_saved_state_does_not_read_as_it_began(tmp_path, capsys):
    bar = new_output("display_data", {VIEW: {"model_id": "1"}, "text/plain": "  0%|  | 0/7"})
    assert publish(write(tmp_path / "a.ipynb", new_code_cell("bar", outputs=[bar])), "-o", tmp_path / "b.ipynb") == 0
    assert "0/7" not in (tmp_path / "b.ipynb").read_text() and "progress bar" in capsys.readouterr().err


@pytest.mark.parametrize(
    "content",
    [
        b"",
        b"\x89PNG\xff\xfe",
        b'{"cells": [',
        b"[]",
        b'{"nbformat": 4, "nbformat_minor": 5, "metadata": {}}',
        b'{"nbformat": 4, "nbformat_minor": 5, "metadata": {}, "cells": [7]}',
        b'{"nbformat": 4, "nbformat_minor": 5, "metadata": {}, "cells": [{"cell_type": "code"}]}',
        b'{"nbformat": 5, "nbformat_minor": 0, "metadata": {}, "cells": []}',
        b'{"nbformat": 99, "nbformat_minor": 0, "metadata": {}, "cells": []}',
    ],
)
def test_a_broken_notebook_gets_one_line(tmp_path, capsys, content):
    (tmp_path / "a.ipynb").write_bytes(content)
    assert publish(tmp_path / "a.ipynb") == 1
    error = capsys.readouterr().err
    assert "a.ipynb is not a" in error
    assert error.count("\n") == 1
    assert [path.name for path in tmp_path.iterdir()] == ["a.ipynb"]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_notebook_saved_on_windows_without_cell_ids_is_read(source, tmp_path, encoding):
    content = json.loads(source.read_bytes())
    for cell in content["cells"]:
        del cell["id"]
    source.write_text(json.dumps(content, indent=1, ensure_ascii=False), encoding=encoding, newline="\r\n")
    assert publish(source, "-o", tmp_path / "out.ipynb") == 0
    assert nbformat.read(tmp_path / "out.ipynb", 4).cells[0].source == "# Größe"
