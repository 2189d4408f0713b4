import json
import traceback

import pytest
import torch
from IPython.core.error import UsageError

import ortlab
from ortlab._capture.state import is_wrapped, state_of
from ortlab._tools.notebook.parsing import read_spec, split_words
from tests.support import count_ort_runs

MAGICS = ["wrap", "unwrap", "report", "graph", "recompute", "compare", "panel", "doctor"]


def test_wrap_rebinds_the_name_and_unwrap_puts_it_back(notebook):
    assert "model now runs on ONNX Runtime" in notebook.run("%ort_wrap model").stdout
    with count_ort_runs() as runs:
        cell = notebook.run("model(x).sum().backward()")
    assert len(runs) >= 2
    assert (cell.stdout, cell.stderr, cell.shown) == ("", "", [])
    assert notebook.variables["plain"][0].weight.grad is not None
    notebook.run("%ort_unwrap model")
    assert notebook.variables["model"] is notebook.variables["plain"]


@pytest.mark.parametrize(
    "line",
    ["--recompute 50% --fast model", "model --fast --recompute='50%'  # half", "model --recompute {half} --fast"],
)
def test_flags_stand_on_either_side(notebook, line):
    notebook.run(f"half = '50%'\n%ort_wrap {line}")
    options = state_of(notebook.variables["model"]).engine.options
    assert (options.recompute, options.fast, options.strict) == ("50%", True, False)


def test_wrap_rebinds_attributes_and_items(notebook):
    notebook.run("from types import SimpleNamespace\nlearner, zoo = SimpleNamespace(net=model), {'a b': model}")
    notebook.run("%ort_wrap learner.net\n%ort_wrap zoo['a b']")
    assert is_wrapped(notebook.variables["learner"].net)
    assert is_wrapped(notebook.variables["zoo"]["a b"])


def test_a_call_runs_once_with_its_arguments_untouched(notebook):
    notebook.run("%ort_wrap model\nseen = []\ndef pick(n): seen.append(n); return x[:n]")
    cell = notebook.run("%ort_report model(**{'input': pick(max(3, -2))})")
    assert notebook.variables["seen"] == [3]
    assert [bundle["text/plain"] for bundle in cell.shown] == [str(ortlab.report(notebook.variables["model"]))]


def test_graph_shows_and_saves(notebook, tmp_path):
    (bundle,) = notebook.run("%ort_wrap model\n%ort_graph model(x) --depth 1 --save 'my graph.svg'").shown
    assert "image/png" in bundle
    assert "GELU" in bundle["text/plain"]
    assert "<svg" in (tmp_path / "my graph.svg").read_text()


@pytest.mark.parametrize("line", ["%ort_graph model(x)", "%ort_recompute model(x) layers"])
def test_a_save_onto_another_file_is_refused_before_the_call(notebook, tmp_path, line):
    (tmp_path / "notes.txt").write_text("mine")
    cell = notebook.attempt(f"%ort_wrap model\n{line} --save notes.txt")
    assert "notes.txt" in cell.stderr and "--force" in cell.stderr and (tmp_path / "notes.txt").read_text() == "mine"
    assert "never called" in str(ortlab.report(notebook.variables["model"]))
    notebook.run(f"{line.removesuffix(' layers')} --save notes.txt --force")
    assert (tmp_path / "notes.txt").read_text(encoding="utf-8") != "mine"


def test_recompute_lists_chooses_and_saves(notebook, tmp_path):
    (table,) = notebook.run("%ort_wrap model\n%ort_recompute model(x)").shown
    model = notebook.variables["model"]
    name = ortlab.plans(model)[0].name
    assert name in table["text/plain"]
    notebook.run(f"%ort_recompute model {name} --save plan.json")
    assert [plan.name for plan in ortlab.plans(model) if plan.enabled] == [name]
    assert name in json.loads((tmp_path / "plan.json").read_text())[0]
    notebook.run("%ort_recompute model off")
    assert not any(plan.enabled for plan in ortlab.plans(model))
    notebook.run("%ort_recompute model plan.json")
    assert ortlab.plans(model)[0].enabled


def test_compare_returns_quietly_on_request(notebook):
    cell = notebook.run("result = %ort_compare -o -q -r 2 -n 1 --no-memory --recompute cheap model(x)")
    assert cell.shown == []
    assert len(notebook.variables["result"].rows) == 2


def test_cell_form_gives_each_contender_the_name_and_restores_the_weights(notebook):
    notebook.run("optimizer = torch.optim.SGD(model.parameters(), lr=1)\ndef loss(): return model(x).square().mean()")
    before = notebook.variables["model"][0].weight.clone()
    step = "optimizer.zero_grad()\nloss().backward()\noptimizer.step()"
    with count_ort_runs() as runs:
        cell = notebook.run(f"%%ort_compare model -r 2 -n 1 --no-memory --recompute off -v result\n{step}")
    assert runs
    assert cell.shown[-1]["text/plain"] == str(notebook.variables["result"])
    assert notebook.variables["model"] is notebook.variables["plain"]
    assert torch.equal(notebook.variables["model"][0].weight, before)


def test_the_panel_is_shown(notebook):
    assert "ortlab-output" in notebook.run("%ort_wrap model\n%ort_panel model(x)").shown[-1]["text/html"]


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("%ort_wrap", "required: model"),
        ("%ort_wrap modle", "'modle' is not defined"),
        ("%ort_wrap model.encoder", "no attribute 'encoder'"),
        ("%ort_wrap x", "x is a Tensor, not an nn.Module"),
        ("%ort_wrap nn.Linear", "is a class"),
        ("%ort_wrap model --quick", "--quick"),
        ("%ort_wrap model(x)", "name of a model"),
        ("%ort_wrap model --recompute 5000x%", "5000x%"),
        ("%ort_unwrap plain", "plain is not wrapped"),
        ("%ort_report plain(x)", "run %ort_wrap plain first"),
        ("%ort_report model(x", "not a Python expression"),
        ("%ort_graph model(y)", "'y' is not defined"),
        ("%ort_graph model", "call"),
        ("%ort_graph model(x) --module nowhere", "nowhere"),
        ("%ort_graph model(x) --save missing/graph.svg", "missing"),
        ("%ort_recompute model(x) Gleu+", "Gleu+"),
        ("%ort_compare model(x) --batch few", "few"),
        ("%ort_compare plain", "give its inputs"),
        ("%%ort_compare model(x)\nmodel(x)", "takes the name"),
        ("%ort_doctor now", "now"),
    ],
)
def test_a_mistake_gets_one_line_and_changes_nothing(notebook, source, cause):
    notebook.run("%ort_wrap model")
    model = notebook.variables["model"]
    cell = notebook.attempt(source)
    assert isinstance(cell.error, UsageError)
    assert cause in cell.stderr
    assert (cell.stdout, cell.stderr.count("\n")) == ("", 1)
    assert notebook.variables["model"] is model


def test_an_error_in_the_model_keeps_its_traceback(notebook):
    cell = notebook.attempt("%ort_wrap model\n%ort_report model(x[:, :3])")
    assert type(cell.error) is RuntimeError
    assert "shapes cannot be multiplied" in str(cell.error)


@pytest.mark.parametrize("name", MAGICS)
def test_help_has_an_example(notebook, name):
    _, heading, examples = notebook.run(f"%ort_{name}?").stdout.partition("Example")
    assert heading
    assert f"%ort_{name}" in examples


def test_words_end_only_outside_brackets_and_quotes():
    line = """-q  model(x, tag=") #", n=[1, -2]) 'a b' # comment"""
    assert list(split_words(line)) == ["-q", """model(x, tag=") #", n=[1, -2])""", "'a b'"]


@pytest.mark.parametrize("words", [["Gelu+", "a.*"], ["Gelu+,a.*"], ["Gelu+,", "a.*"], ["['Gelu+', 'a.*']"]])
def test_a_list_of_plans_is_read_however_it_is_typed(words):
    assert read_spec(words) == ["Gelu+", "a.*"]


@pytest.mark.parametrize(
    ("change", "said"),
    [
        ("model.double()", "PyTorch will run it, not ONNX Runtime. Its weights are float64"),
        ("model.to('meta')", "on the meta device. To train it in ORT, load its weights"),
        ("model[2].double()", "only a part of it will run on ONNX Runtime. 19% of its weights are float64"),
        ("model.bfloat16()", "now runs on ONNX Runtime"),
    ],
)
def test_wrap_says_at_once_what_keeps_a_model_out(notebook, change, said):
    assert said in notebook.run(f"{change};\n%ort_wrap model").stdout


def test_a_magic_that_is_assigned_never_loses_the_model(notebook):
    notebook.run("model = %ort_wrap model\nmodel(x)\nortlab.report(model)")
    assert "would be lost" in str(notebook.attempt("model = %ort_recompute model cheap").error)
    notebook.run("model = %ort_unwrap model\nassert model is plain")
    assert notebook.run("%ort_wrap model").value is None


def test_a_second_wrap_names_the_options_that_it_resets(notebook):
    said = notebook.run("%ort_wrap model --recompute cheap --strict\n%ort_wrap model").stdout
    assert "recompute='off' (was 'cheap')" in said and "strict=False (was True)" in said


def test_a_choice_of_recompute_is_one_line_and_spaces_are_forgiven(notebook):
    notebook.run("%ort_wrap model --recompute 3 MB")
    line = notebook.run("%ort_recompute model(x) 90 %").shown[-1]["text/plain"]
    assert line.startswith("Recompute is 90% from the next call on: ") and "\n" not in line
    assert "such as 8,16,32, not 4,8,many" in str(notebook.attempt("%ort_compare model(x) --batch 4, 8, many").error)


OWN_MODEL = """
class Own(nn.Sequential):
    def forward(self, batch):
        return super().forward(batch + 1)
model = Own(*model)
%ort_wrap model
"""


def test_a_wrong_shape_shows_the_cause_and_the_users_line_under_every_magic(notebook):
    notebook.run(f"%colors nocolor\n{OWN_MODEL}")
    lines = [f"%ort_{name} model(x[:, :5])" for name in ("compare", "estimate", "panel", "recompute", "report")]
    for line in *lines, "%ort_export model(x[:, :5]) a.onnx", "%%ort_record -q\nmodel(x[:, :5])":
        cell = notebook.attempt(line)
        assert type(cell.error) is RuntimeError and "32" in str(cell.error), line
        assert "batch + 1" in cell.stdout and "ortlab/_" not in cell.stdout, cell.stdout
        assert len(cell.stdout.splitlines()) < 35, cell.stdout


def test_an_error_within_a_trace_names_its_line(notebook):
    notebook.run(OWN_MODEL.replace("batch + 1", "x[batch]"))
    cell = notebook.attempt("%ort_report model(torch.tensor([1, 20]))")
    assert isinstance(cell.error, IndexError) and cell.error.__notes__ == ["It was raised at In[2]:3."]
    assert "It was raised" in cell.stdout


@pytest.mark.parametrize("magic", ["record -q", "watch model", "compare model"])
def test_lines_under_a_cell_magic_count_as_in_the_cell(notebook, magic):
    error = notebook.attempt(f"%%ort_{magic}\nmodel(x)\n1 / 0").error
    assert traceback.extract_tb(error.__traceback__)[-1].lineno == 3


def test_errors_of_the_users_own_keep_their_type_and_their_cause(notebook):
    assert isinstance(notebook.attempt("%%ort_record\nopen('nowhere')").error, FileNotFoundError)
    cell = notebook.attempt("%%ort_record\ntry: {}['key']\nexcept KeyError as error: raise ValueError('no') from error")
    assert type(cell.error) is ValueError and "KeyError" in cell.stdout


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("%ort_compare model(x) --recompute 0.5", "a share is written as '50%'"),
        ("%ort_compare model(x) --provider tpu", "not 'tpu'"),
        ("%ort_wrap model --provider tpu", "not 'tpu'"),
        ("%ort_recompute model(x) 0.5", "a share is written as '50%'"),
        ("%ort_recompute 50%", "%ort_recompute model 50%"),
        ("%ort_recompute layers model(x)", "the model comes first"),
        ("%ort_estimate model(x) --within 4 G", "such as '4GB' or '512MiB', not '4G'"),
        ("%ort_graph model(x) --depth 0", "from 1 up"),
        ("%ort_graph model(x) --module 7", "no module '7'"),
        ("%ort_graph model(x) --color gradient", "%%ort_record --values"),
        ("%ort_panel model(x) --loss x", "--loss takes a function"),
        ("%%ort_record -v 1st\nmodel(x)", "variable's name"),
        ("%ort_report outer", "give outer[0]"),
    ],
)
def test_flags_are_checked_before_the_model_runs(notebook, line, cause):
    notebook.run("calls = []\nmodel.register_forward_pre_hook(lambda *_: calls.append(1))")
    notebook.run("%ort_wrap model\nouter = nn.Sequential(model)")
    error = notebook.attempt(line).error
    assert isinstance(error, UsageError) and cause in str(error)
    assert notebook.variables["calls"] == []


def test_offered_code_runs_where_ortlab_was_never_imported(notebook):
    notebook.run("del ortlab\n%reload_ext ortlab\nnet = model\ndel model, plain\n%ort_wrap net --provider cpu")
    code = notebook.run("%ort_panel net(x)").shown[-1]["text/plain"].splitlines()[1]
    notebook.run(code.replace("off", "cheap"))
    options = state_of(notebook.variables["net"]).engine.options
    assert (options.recompute, options.provider) == ("cheap", "cpu")


def test_a_saved_region_is_called_what_it_is(notebook):
    said = notebook.run("%ort_wrap model\n%ort_graph model(x) --save part.onnx").stdout
    assert "one ORT region (1 of 1" in said and "%ort_export" in said


def test_advice_and_plain_code_name_the_users_variable(notebook):
    notebook.run("net = nn.Sequential(*(nn.Sequential(nn.Linear(8, 8), nn.GELU()) for _ in range(2)))\ndel model")
    notebook.run("%ort_wrap net\n%ort_recompute net(x) layers\nexec(ortlab.plans(net).code)")
    notebook.run("%ort_compare net(x) -q -r 1 -n 1 --no-memory --provider cpu --provider cpu -v result")
    assert notebook.variables["result"]._findings.variable == "net"
