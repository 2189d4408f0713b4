import pytest
from IPython.core.error import UsageError


def test_the_magic_shows_an_estimate_without_running_the_call(notebook):
    notebook.run("model.double(); x = x.double(); optimizer = torch.optim.Adam(model.parameters()); model[1].seen = []")
    notebook.run("model[1].register_forward_hook(lambda module, *_: module.seen.append(1))")
    (shown,) = notebook.run("%ort_estimate model(x) --within 64GB --optimizer optimizer -v estimate").shown
    assert "Choose plain PyTorch" in shown["text/plain"] and "It includes Adam" in shown["text/html"]
    assert notebook.variables["estimate"].batch == 4 and notebook.variables["model"][1].seen == []


@pytest.mark.parametrize("line", ["torch.nn.MSELoss()(net(x), x)", "net(x).sum().backward()", "net.train()(x)"])
def test_a_call_within_a_loss_is_not_run_either_and_the_code_names_the_variable(notebook, line):
    notebook.run("net = model.double(); x = x.double(); net[1].seen = []")
    notebook.run("net[1].register_forward_hook(lambda module, *_: module.seen.append(1))")
    notebook.run(f"%ort_estimate {line} -v estimate")
    name = "model" if "train" in line else "net"
    assert (
        notebook.variables["estimate"].rows[-1].code
        == f'import ortlab\n{name} = ortlab.wrap({name}, recompute="layers")'
    )
    assert notebook.variables["net"][1].seen == []


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("model", "needs a call"),
        ("model(x) --within 4", "with its unit"),
        ("model(x) --optimizer optimiser", "not 'optimiser'"),
        ("model.eval()", "not of a method"),
    ],
)
def test_a_bad_line_gets_one_sentence(notebook, line, cause):
    error = notebook.attempt(f"%ort_estimate {line}").error
    assert isinstance(error, UsageError) and cause in str(error)
