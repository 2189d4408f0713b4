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


def test_a_refusal_is_one_line(notebook):
    assert "the loss needs 'target'" in notebook.attempt("%ort_export model(x) a.onnx --loss nn.MSELoss()").stderr
    assert "must end in .onnx" in notebook.attempt("%ort_export model(x) a.pt").stderr
