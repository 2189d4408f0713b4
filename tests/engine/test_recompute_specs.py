import json
import pickle

import pytest
import torch
from torch import nn

import ortlab
from ortlab._engine.recompute.spec import PlanFile, parse_size, parse_spec
from tests.engine.stash import Twins, small_gpt


@pytest.fixture(scope="module")
def wrapped():
    return Twins(*small_gpt()).step().wrapped


def enabled(table):
    return {plan.name for plan in table if plan.enabled}


FILES = {
    "plain": b'["Gelu+:1:-1", "LayerNormalization+:1:-1"]',
    "several to a string": b'["Gelu+:1:-1,LayerNormalization+:2:-1,Gemm+:0:-1"]',
    "a byte order mark and CRLF": b'\xef\xbb\xbf[\r\n "Gelu+:1:-1",\r\n "LayerNormalization+:1:-1"\r\n]\r\n',
    "UTF-16": '["Gelu+:1:-1", "LayerNormalization+:1:-1"]'.encode("utf-16"),
    "spaces and a last comma": b'[" Gelu+ : 1 : -1 , ", "LayerNormalization+:1:-1",]',
    "comments and single quotes": b"// saved by hand\n['Gelu+:1:-1', /* norms */ 'LayerNormalization+:1:-1']",
    "ORTModule's fused names": b'["BiasGelu+:1:-1", "Reshape+LayerNormalization+:1:-1", "Where+:0:-1"]',
}


@pytest.mark.parametrize("name", FILES)
def test_plan_files_as_people_save_them(wrapped, tmp_path, name):
    path = tmp_path / "plan.json"
    path.write_bytes(FILES[name])
    assert enabled(ortlab.set_recompute(wrapped, path)) == {"Gelu+", "LayerNormalization+"}
    assert enabled(ortlab.set_recompute(wrapped, str(path))) == {"Gelu+", "LayerNormalization+"}


def test_ortmodules_name_for_a_plan_that_starts_with_a_product(wrapped):
    assert enabled(ortlab.set_recompute(wrapped, "Add+Softmax+")) == {"FusedMatMul+Add+Softmax+"}


def test_a_file_for_another_model_is_used_as_far_as_it_fits(wrapped, tmp_path):
    path = tmp_path / "plan.json"
    path.write_text('["Cast+:1:-1", "BiasGelu+:1:-1", "FusedMatMul+:1:-1", "Reshape+Sub+Mul+Cast+:1:-1"]')
    with pytest.warns(ortlab.OrtlabWarning, match=r"no such plans: Cast\+, Reshape\+Sub\+Mul\+Cast\+$"):
        assert enabled(ortlab.set_recompute(wrapped, path)) == {"Gelu+", "Gemm+"}
    with pytest.raises(ValueError, match="no plan"):
        ortlab.set_recompute(wrapped, ["Cast+", "Gelu+"])


class WrittenOutGelu(nn.Module):
    def forward(self, x):
        return 0.5 * x * (1 + torch.tanh(0.7978845608 * (x + 0.044715 * x**3)))


def test_ortmodules_name_for_a_gelu_that_is_written_out():
    layers = nn.Linear(4, 64), WrittenOutGelu(), nn.Linear(64, 1), nn.Flatten(0)
    twins = Twins(nn.Sequential(*layers), (torch.randn(1, 4),)).step()
    holders = ortlab.set_recompute(twins.wrapped, "FastGelu+").summary.holders
    assert holders == {"0": (4 + 64) * 4}
    twins.step()


def test_a_saved_file_gives_the_same_selection(wrapped, tmp_path):
    table = ortlab.set_recompute(wrapped, ["Gelu+:1:2", "Gemm+"])
    path = table.save(tmp_path / "plan.json")
    assert sorted(json.loads(path.read_text())) == ["Gelu+:1:2", "Gemm+:1:-1"]
    ortlab.set_recompute(wrapped, "off")
    assert ortlab.set_recompute(wrapped, path).summary.stash_bytes == table.summary.stash_bytes


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b'{"Gelu+": 1}', "it holds a dict"),
        (b"", "not a JSON array"),
        (b'["Gelu+:1:-1"', "not a JSON array"),
        (b"[1]", "not 1"),
        (b'["Gelu+" # the activation\n "Cast+"]', "a comma is missing after 'Gelu\\+'"),
        (b'["Gelu' + b" " * 20_000 + b'+"]', "over 4096 characters"),
        (b"/* " * 100_000, "not a JSON array"),
        (b"[" * 100_000, "not a JSON array"),
        (b'["Cast+:1:-1"]', "no plan 'Cast\\+'"),
        (b'["Gelu+:3:-1"]', "strategy"),
        (b'["Gelu"]', "ends with '\\+'"),
        (b"\xff\xfe\xfd", "not a JSON array"),
        (b" " * (2 << 20), "over 1 MiB"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_names_its_fault(wrapped, tmp_path, content, cause):
    path = tmp_path / "plan.json"
    path.write_bytes(content)
    with pytest.raises(ValueError, match=cause):
        ortlab.set_recompute(wrapped, path)


@pytest.mark.parametrize(
    ("spec", "cause"),
    [
        ("missing.json", "cannot read the plan file"),
        ("layer", "the nearest are layers"),
        ("150%", "from 0% to 100%"),
        ("-5MB", "a budget is a size"),
        ("300", "needs its unit"),
        ("", "not a recompute spec"),
        (0.5, "a share is written as '50%'"),
        ("0.5", "a share is written as '50%'"),
        ("4G", "a size is written as '4GB'"),
        ("50 percent", "a share is written as '50%'"),
        (3e9, "a size is written as '3000000000B'"),
        ("Gelu", "as in 'Gelu\\+', and the modules of that class are blocks.\\*.mixer.1"),
        ("mixer", "whole path; give blocks.\\*.mixer"),
        (["50%", "Gelu+"], "cannot be combined"),
        ("peak:4", "a peak is a size"),
        ("peak:50%", "a peak is a size"),
        (None, "recompute takes"),
        (["Gelu+:1:-2"], "count"),
        (["Gelu+:x"], "name:strategy:count"),
        (["Softmax+"], "the nearest are FusedMatMul\\+Add\\+Softmax\\+"),
        (["blocks.*.mlp"], "pattern of a module"),
    ],
)
def test_a_bad_spec_names_its_fault_and_changes_nothing(wrapped, spec, cause):
    ortlab.set_recompute(wrapped, "Gelu+")
    for change in lambda: ortlab.set_recompute(wrapped, spec), lambda: ortlab.wrap(wrapped, recompute=spec):
        with pytest.raises((ValueError, TypeError), match=cause):
            change()
        assert enabled(ortlab.plans(wrapped)) == {"Gelu+"}


@pytest.mark.parametrize("spec", ["0.3 MB", "300kb", "290KiB", " 50 % ", ["50", "%"], ["0.3", "MB"]])
def test_budgets_as_people_type_them(wrapped, spec):
    summary = ortlab.set_recompute(wrapped, spec).summary
    limit = summary.stash_bytes_off / 2 if "%" in spec else 300_000
    assert 0.8 * limit < summary.stash_bytes <= limit


def test_a_plan_of_train_mode_is_not_refused_after_an_eval_call():
    layers = nn.Linear(8, 64), nn.Tanh(), nn.Dropout(0.5), nn.Linear(64, 1), nn.Flatten(0)
    twins = Twins(nn.Sequential(*layers), (torch.randn(1, 8),))
    for has_trained in False, True:
        twins.wrapped.eval()(*twins.args).backward()
        ortlab.set_recompute(twins.wrapped, "Dropout+")
        twins.wrapped(*twins.args).backward()
        with pytest.raises(ValueError, match="no plan 'Gleu" + ".*Dropout" * has_trained):
            ortlab.set_recompute(twins.wrapped, "Gleu+")
        twins.wrapped.train()
        assert enabled(ortlab.plans(twins.step().wrapped)) == {"Dropout+"}


@pytest.mark.parametrize("spec", ["cheap", "50%", "peak:4GB", ("Gelu+:1:2", "0")])
def test_a_spec_is_pickled_as_it_is_written(spec):
    stored = pickle.dumps(ortlab.wrap(nn.Sequential(nn.GELU()), recompute=spec))
    assert b"recompute.spec" not in stored
    assert ortlab.plans(pickle.loads(stored)).summary.spec == spec


def test_a_plan_file_in_a_released_pickle_is_parsed():
    released = b"\x80\x02cortlab._engine.recompute.spec\nPlanFile\nX\t\x00\x00\x00BiasGelu+\x85\x85\x81."
    spec = parse_spec(pickle.loads(released))
    assert isinstance(spec, PlanFile) and [plan.name for plan in spec.plans] == ["Gelu+"]


@pytest.mark.parametrize(
    ("size", "count"), [("4GB", 4e9), ("512 MiB", 2**29), (".5kb", 500), ("+2B", 2), ("1tib", 2**40)]
)
def test_a_size_means_the_same_everywhere(size, count):
    assert parse_size(size, "within") == parse_spec(size).limit(0) == parse_spec(f"peak: {size}").limit == count
