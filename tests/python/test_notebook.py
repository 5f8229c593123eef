import ast
import re

import nbformat
import pytest
from harness import TESTS
from nbclient import NotebookClient

NOTEBOOK = TESTS.parent / "examples/tutorial.ipynb"


def code_cells(notebook):
    return [cell for cell in notebook.cells if cell.cell_type == "code"]


@pytest.mark.slow
def test_the_tutorial_runs_in_a_real_kernel_and_learns():
    notebook = nbformat.read(NOTEBOOK, 4)
    NotebookClient(notebook, timeout=300).execute()
    _, training, evaluation, _, tuning = (cell.outputs for cell in code_cells(notebook))
    printed = "".join(output.get("text", "") for output in [*training, *tuning])
    assert re.search(r"30\.\dk/30\.\dk steps", printed)
    # tqdm's is about widgets, and comes from importing the libraries.
    assert re.findall("(?<!Tqdm)Warning.*", printed) == []
    assert "image/png" in training[-1].data
    assert ast.literal_eval(evaluation[-1].data["text/plain"])["info/is_success"] >= 0.9
    assert float(tuning[-1].data["text/plain"]) >= 0.8


def test_it_takes_under_15_lines_from_the_class_to_the_plot():
    source = code_cells(nbformat.read(NOTEBOOK, 4))[1].source
    assert len(source.splitlines()) < 15
    assert source in (TESTS.parent / "docs/python.md").read_text(encoding="utf-8")
