"""Words, HTML and the saved file, from made-up findings."""

import json
import math
import re
from dataclasses import replace

import matplotlib
import pytest

import ortlab
from ortlab._tools.comparison.findings import (
    Agreement,
    Difference,
    Entry,
    Findings,
    Memory,
    ModuleTime,
    Moment,
    Sample,
    Setup,
    SweepPoint,
)

MARKUP = "<img src=x onerror=alert(1)>$\\oops$"


def entry(name, kind, seconds, activations, error=1e-7, **fields):
    timeline = Moment(0, 0, 0), Moment(seconds / 3, activations, 0), Moment(seconds, 0, 10**6)
    differences = {"gradients": Difference("w.grad[0]", error, error, 1e-3)}
    return Entry(
        name,
        kind,
        first_seconds=1.0,
        samples=[Sample(index, seconds / 3, 2 * seconds / 3, 0) for index in range(8)],
        memory=Memory(10**6, activations, timeline, seconds / 3),
        agreement=None if kind == "pytorch" else Agreement(differences, own_random_numbers=False),
        **fields,
    )


def result(*entries, model="Net"):
    setup = Setup(model, "[4, 8]", "train", "the scalar output", "a gauge")
    return ortlab.Comparison(Findings(setup, {"threads": "2"}, [entry("PyTorch", "pytorch", 0.1, 10**8), *entries]))


def test_a_loss_is_admitted_and_explained():
    modules = [ModuleTime("blocks.*.conv", {"conv2d": 0.05}, {"Conv": 0.03, "ConvGrad": 0.11})]
    _, speed, _, advice = result(entry("ortlab", "ortlab", 0.2, 10**8, modules=modules)).summary
    assert "No, 2.00× slower" in speed and "blocks.*.conv (90.0 ms)" in speed and "ConvGrad" in speed
    assert "Nothing" in advice


def test_a_loss_outside_the_operators_is_called_that():
    modules = [ModuleTime("head", {"linear": 0.05}, {"Gemm": 0.06})]
    assert "outside the operators" in result(entry("ortlab", "ortlab", 0.2, 10**8, modules=modules)).summary[1]


def test_the_advice_gives_the_code_and_never_a_wrong_contender():
    _, speed, _, advice = result(
        entry("ortlab", "ortlab", 0.1, 10**8),
        entry("ortlab fast", "ortlab", 0.08, 10**8, options={"fast": True}),
        entry("ortlab recompute=layers", "ortlab", 0.125, 2 * 10**7, options={"recompute": "layers"}),
        entry("ortlab strict", "ortlab", 0.01, 10, error=0.5, options={"strict": True}),
    ).summary
    assert "No measurable difference" in speed
    assert "ortlab.wrap(model, fast=True) is 1.25× faster" in advice
    assert "recompute='layers'" in advice and "20%" in advice and "1.25× slower" in advice
    assert "strict" not in advice


def test_the_advice_takes_the_plainest_of_equally_fast_settings():
    rivals = entry("ortlab", "ortlab", 0.08, 10**8), entry("fast", "ortlab", 0.0799, 10**8, options={"fast": True})
    assert "ortlab.wrap(model) is 1.25× faster" in result(*rivals).summary[3]


def test_the_advice_takes_the_quicker_of_nearly_equal_peaks():
    rivals = entry("ortlab", "ortlab", 0.152, 68 * 10**5), entry("checkpoint", "checkpoint", 0.114, 69 * 10**5)
    assert "checkpoint for memory" in result(*rivals).summary[3]


@pytest.mark.parametrize(("typical", "words"), [(0.099, "No measurable difference"), (0.096, "1.04–1.25× faster")])
def test_a_speed_up_never_contradicts_the_times_beside_it(typical, words):
    comparison = result(entry("ortlab", "ortlab", 0.1, 10**8))
    times = [0.05, 0.05, 0.05, 0.1, 0.2, 0.2, 0.2], [0.04, 0.04, 0.04, typical, 0.16, 0.16, 0.16]
    for each, seconds in zip(comparison._findings.entries, times, strict=True):
        each.samples = [Sample(index, second, 0, 0) for index, second in enumerate(seconds)]
    assert words in comparison.summary[1]


def test_the_text_has_the_sweep_and_the_training():
    sweep = [SweepPoint("batch", 32, [Sample(0, 0.25, 0, 0)], 5 * 10**6)]
    text = repr(result(entry("ortlab", "ortlab", 0.1, 10**8, sweep=sweep, losses=[1.0, 0.125])))
    assert re.search(r"batch 32 +– +250.0 ms, 5.0 MB", text) and re.search(r"after 2 steps +loss\nortlab +0.125", text)


def test_what_the_pool_keeps_counts_against_ortlab():
    pooled = entry("ortlab", "ortlab", 0.1, 9 * 10**7)
    pooled.memory = replace(pooled.memory, pool=2 * 10**7)
    assert [row["peak_bytes"] for row in result(pooled).rows] == [101 * 10**6, 111 * 10**6]
    assert "20.0 MB of spare blocks" in result(pooled).summary[2]


def test_the_page_is_whole_offline_and_names_stay_text():
    settings = dict(matplotlib.rcParams)
    modules = [ModuleTime(MARKUP, {MARKUP: 0.05}, {MARKUP: 0.2})]
    failed = Entry("torch.compile", "compile", error=MARKUP)
    page = result(entry("ortlab", "ortlab", 0.2, 10**8, modules=modules), failed, model=MARKUP)._repr_html_()
    sources = re.findall(r"<img src=(.{22})", page)
    assert sources == ['"data:image/png;base64'] * 5
    assert "&lt;img src=x" in page and "<script" not in page and "http" not in re.sub(r"base64,[^\"]*", "", page)
    assert dict(matplotlib.rcParams) == settings


def test_infinities_survive_as_strict_json(tmp_path):
    path = tmp_path / "result.json"
    result(entry("ortlab", "ortlab", 0.1, 10**8, error=math.inf, losses=[1.0, math.nan])).save(path)
    json.loads(path.read_text(), parse_constant=pytest.fail)
    row = ortlab.Comparison.load(path).rows[1]
    assert row["gradient_error"] == math.inf and math.isnan(row["losses"][1])


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda text: text[:50], "is not JSON"),
        (lambda text: "[" * 100_000, "is not JSON"),
        (lambda text: "[1]", "not a saved ortlab comparison"),
        (lambda text: text.replace('"version": 1', '"version": 2'), "version 2"),
        (lambda text: text.replace('"round": 3', '"round": "x"'), r"damaged at entries\.0\.samples\.3\.round"),
        (lambda text: json.dumps(json.loads(text) | {"entries": []}), "samples are missing"),
    ],
)
def test_a_bad_file_gets_a_clear_error(tmp_path, damage, message):
    path = tmp_path / "result.json"
    result().save(path)
    path.write_text(damage(path.read_text()))
    with pytest.raises(ValueError, match=message):
        ortlab.Comparison.load(path)
