import re
import runpy
from pathlib import Path

import pytest
import torch

DOCS = Path(__file__).parents[1] / "docs"


def snippets(page):
    return re.findall(r"```python\n(.*?)```", (DOCS / page).read_text(), re.DOTALL)


def test_the_config_reference_is_current():
    generator = runpy.run_path(str(DOCS / "make_config_reference.py"))
    assert generator["PAGE"].read_text() == generator["page"](), "run docs/make_config_reference.py"


def test_the_example_of_ones_own_network_learns_its_circle(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)
    exec(snippets("training.md")[-1], names := {})
    assert names["x"].mean(0).tolist() == pytest.approx([0, 1], abs=0.1) and names["x"].std(0).max() < 0.2
