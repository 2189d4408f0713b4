from pathlib import Path

from tests.notebook.conftest import notebook  # noqa: F401

from .files import File

# ruff: noqa: F811


def test_the_magic_exports_a_call_with_its_labels_and_shows_a_summary(notebook):
    notebook.run("y, opt = torch.tensor([0, 1, 1, 0]), torch.optim.AdamW(model.parameters())")
    cell = notebook.run(
        "%ort_export model(x, y) '<b>.onnx' --loss nn.CrossEntropyLoss() --optimizer opt -v step --netron"
    )
    shown, netron = cell.shown
    assert "<b>" not in netron["text/html"] and "ortlab-netron" in netron["text/html"]
    assert "Training step" in shown["text/plain"] and "batch × 8" in shown["text/plain"]
    assert "&lt;b&gt;.safetensors" in shown["text/html"]
    assert File(notebook.variables["step"]).inputs["target"] == ["batch"]


def test_netron_opens_a_module_or_the_update_of_a_weight(notebook):
    notebook.run("net = nn.Sequential(nn.Linear(8, 2)); opt = torch.optim.SGD(net.parameters())")
    for module in "0", "optimizer.0.weight":
        cell = notebook.run(f"%ort_export net(x) a.onnx --loss torch.sum --optimizer opt --netron {module}")
        assert f"Netron on {module} in a.onnx" in cell.shown[1]["text/plain"]


def test_a_mistake_gets_one_line_that_names_it(notebook):
    notebook.run("y, opt, missing = torch.tensor([0, 1, 1, 0]), torch.optim.AdamW(model.parameters()), None")
    for command, said in {
        "model(x) a.onnx --loss nn.MSELoss()": "the loss needs 'target'",
        "model(x) a.pt": "must end in .onnx",
        "model(x, y) a.onnx --loss nn.CrossEntropyLoss": "as in CrossEntropyLoss()",
        "model(x, y) a.onnx --optimizer opt": "--loss",
        "model(x, target=y) a.onnx": "--loss",
        "model(x) a.onnx --optimizer opt": "--loss",
        "model(x) a.onnx --outputs": "--loss",
        "model(x) a.onnx --optimizer torch.optim.AdamW": "as in AdamW(model.parameters())",
        "model(x) a.onnx --optimizer missing": "missing is None",
        "model(x) a.onnx --netron blocks": "model has no module 'blocks'",
        "model(x) a.onnx --netron optimizer": "model has no module 'optimizer'",
        "model(x) {undefined}.onnx": "cannot fill in {undefined}",
        "model(x) $undefined.onnx": "cannot fill in $undefined",
    }.items():
        (line,) = notebook.attempt(f"%ort_export {command}").stderr.splitlines()
        assert said in line
    cell = notebook.attempt("%ort_export model(x, y[:3]) a.onnx --loss nn.CrossEntropyLoss()")
    assert "Expected input batch_size (4) to match" in str(cell.error) and len(cell.stdout.splitlines()) < 40
    assert not list(Path().glob("*.onnx"))


def test_the_magic_replaces_another_file_only_by_force(notebook):
    Path("a.onnx").write_text("another tool's")
    assert "--force" in notebook.attempt("%ort_export model(x) a.onnx").stderr
    notebook.run("%ort_export model(x) a.onnx --loss torch.sum --grad-norm --outputs --force -v step")
    assert File(notebook.variables["step"]).outputs[-2:] == ["grad_norm", "output"]
