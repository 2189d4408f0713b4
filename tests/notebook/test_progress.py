import nbformat
from nbclient import NotebookClient

SLOW_FIRST_CALL = """
import time, torch, ortlab
from ortlab._capture.transitions import progress_observers

model = ortlab.wrap(torch.nn.Linear(4, 4))
delays = iter([1.5])
progress_observers.append(lambda message: time.sleep(next(delays, 0)))
"""


def test_a_long_call_shows_progress_without_the_extension_and_clears_it():
    sources = SLOW_FIRST_CALL, "model(torch.ones(4));", "model(torch.ones(4));"
    notebook = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, sources)))
    drawn = []

    class Watching(NotebookClient):
        def process_message(self, message, cell, cell_index):
            if message["msg_type"].endswith("display_data"):
                drawn.append((cell_index, message["content"]["data"].get("text/plain", "")))
            return super().process_message(message, cell, cell_index)

    Watching(notebook, timeout=120).execute()
    assert any(text.startswith("ortlab: ") for _, text in drawn)
    assert {index for index, _ in drawn} == {1}
    assert [output.get("data") for cell in notebook.cells for output in cell.outputs] == [{}]
