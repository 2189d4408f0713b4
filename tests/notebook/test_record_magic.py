def text_of(cell):
    return "\n".join(bundle["text/plain"] for bundle in cell.shown)


def test_a_cell_is_recorded_and_drawn(notebook):
    notebook.run("%ort_wrap model\noptimizer = torch.optim.SGD(model.parameters(), 0.1)")
    cell = notebook.run(
        "%%ort_record --values -v step\nout = model(x)\n(out - 9).log().sum().backward()\noptimizer.step()"
    )
    found = notebook.variables["step"].first_nonfinite
    assert (found.op, found.source) == ("log", "In[3]:3") and notebook.variables["out"].shape == (4, 2)
    assert "first NaN" in text_of(cell) and "SGD" in text_of(cell)
    assert "recorded step" in text_of(notebook.run("%ort_report step"))
    assert "RMS" in text_of(notebook.run("%ort_graph step --color gradient"))
    assert "Gelu+" in text_of(notebook.run("%ort_recompute step"))
    assert "record cannot be changed" in str(notebook.attempt("%ort_recompute step 50%").error)


def test_a_line_with_several_models_or_a_loss(notebook):
    notebook.run("%ort_wrap model\nhead = nn.Linear(2, 1)")
    text = text_of(notebook.run("%ort_graph head(model(x)) --depth 9"))
    assert "Gelu" in text and "head" in text
    assert "mean" in text_of(notebook.run("%ort_graph model(x).square().mean() --depth 9"))
    notebook.run("first = nn.Linear(8, 8)")
    assert "first" in text_of(notebook.run("%ort_graph model(first(x))"))
    assert "Gelu" in text_of(notebook.run("%ort_graph model(first(x)) --module 1"))
    assert "is not wrapped" in str(notebook.attempt("%ort_graph first(x)").error)


def test_what_ran_before_an_error_is_drawn(notebook):
    notebook.run("model.append(nn.Linear(3, 3))\n%ort_wrap model")
    for source in "%ort_graph model(x) --depth 9", "%%ort_record\nmodel(x)":
        cell = notebook.attempt(source)
        assert isinstance(cell.error, RuntimeError) and "shapes cannot be multiplied" in str(cell.error)
        assert "gelu" in text_of(cell).lower() and "RuntimeError" in text_of(cell)


def test_a_loop_is_watched_and_stopped(notebook):
    notebook.run("optimizer = torch.optim.SGD(model.parameters(), 0.01)")
    loop = "for at in range(9):\n    (model(x).square() - 9 * (at == 5)).sqrt().mean().backward()\n    optimizer.step()"
    cell = notebook.attempt(f"%%ort_watch model --every 2\n{loop}")
    assert isinstance(cell.error, notebook.variables["ortlab"].OrtlabError) and "sqrt (In[3]:3)" in str(cell.error)
    assert notebook.variables["ort_run"].stopped_at == 5 and "<img" in cell.shown[0]["text/html"]
    assert "In step 5 the loss is NaN" in text_of(notebook.run(f"%%ort_watch model --no-stop -v run\n{loop}"))
    assert "every must be" in str(notebook.attempt(f"%%ort_watch model --every 0\n{loop}").error)


def test_times_are_shown_and_two_records_compared(notebook):
    assert "optimizer" in text_of(notebook.run("%%ort_record --times -v before\nmodel(x).sum().backward()"))
    notebook.run("model.append(nn.Tanh())")
    notebook.run("%%ort_record --times -q -v after\nmodel(x).sum().backward()")
    assert "added" in text_of(notebook.run("%ort_diff before after"))
    assert "after must be a recorded step" in str(notebook.attempt("%ort_diff before model").error)
    assert "nowhere" in str(notebook.attempt("%ort_diff before nowhere").error)
