"""The manual's examples and the notebooks run, and the layers are as the manual says."""

import ast
import re
import runpy
from functools import cache
from pathlib import Path

import nbformat
import numpy as np
import pytest
from conftest import SMOLLM
from nbclient import NotebookClient

import constrained
from constrained import load_model

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


@cache
def load_once(name, options):
    return load_model(name, **ast.literal_eval(options))


@pytest.fixture
def scratch(tmp_path, monkeypatch, smol_model):
    def load(name, **options):
        return smol_model if name == SMOLLM else load_once(name, repr(options))

    (tmp_path / "examples").symlink_to(ROOT / "examples")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(constrained, "load_model", load)
    return tmp_path


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_page_runs_and_its_links_lead_somewhere(page, scratch):
    text = page.read_text()
    blocks = re.findall(r"```python\n(?!# Needs)(.*?)```", text, re.DOTALL)
    (scratch / "page.py").write_text("\n".join(blocks))
    runpy.run_path("page.py")
    targets = re.findall(r"\]\((?!https:)([^)#]+)", re.sub(r"```.*?```", "", text, flags=re.DOTALL))
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_demo_finds_what_is_on_the_page(scratch):
    found = runpy.run_path("examples/first_boxes.py")["found"]
    drawn = [[89, 48, 264, 74], [90, 105, 699, 165], [89, 196, 283, 219], [90, 245, 660, 353]]
    assert np.abs(found.xyxy - drawn).max() < 10
    assert (found.labels[-1], found.texts[0], found.problems) == ("otsl", "River Notes", [])
    assert (scratch / "out/page.png").exists()


@pytest.mark.parametrize("path", sorted(ROOT.glob("notebooks/*.ipynb")), ids=lambda path: path.stem)
def test_a_notebook_runs_and_shows_a_picture(path, monkeypatch):
    monkeypatch.setenv("NOTEBOOKS_SMALL", "1")
    notebook = nbformat.read(path, 4)
    NotebookClient(notebook, timeout=200, resources={"metadata": {"path": path.parent}}).execute()
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    assert any("image/png" in output.get("data", {}) for output in outputs)


def test_imports_go_one_way():
    layers = re.findall(r"^\| `(\w+)/`", (ROOT / "docs/architecture.md").read_text(), re.MULTILINE)
    for path in ROOT.glob("constrained/*/*.py"):
        used = set(re.findall(r"from constrained\.(\w+)\.", path.read_text()))
        assert used <= set(layers[: layers.index(path.parent.name) + 1]), path
