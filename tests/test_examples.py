"""The notebook-style example. The other examples are tested beside what they show."""

import runpy
import sys
from pathlib import Path

import torch
from PIL import Image

from tests.support import cli

NOTEBOOK = Path(__file__).parents[1] / "examples" / "notebook.py"


def test_the_notebook_trains_saves_loads_evaluates_and_plots(tiny_shards, tmp_path, monkeypatch, capsys):
    assert len(NOTEBOOK.read_text().splitlines()) < 40
    monkeypatch.setattr(sys, "argv", ["notebook.py", str(tiny_shards), str(tmp_path), "20"])
    names = runpy.run_path(str(NOTEBOOK), run_name="__main__")

    model = names["model"]
    trained = names["module"].averaged().to(model.device)
    x = torch.randn(3, *model.shape, device=model.device)
    t = torch.tensor([0.2, 0.5, 0.8], device=model.device)
    condition = {"label": torch.arange(3, device=model.device)}
    torch.testing.assert_close(model(x, t, condition), trained(x, t, condition))

    result = names["result"]
    assert [cell.scale for cell in result.cells] == [1, 1.5, 2, 3]
    assert len({cell.distance for cell in result.cells}) == 4
    assert f"Scale {result.best.scale:g} is best" in capsys.readouterr().out
    assert Image.open(tmp_path / "scales.png").convert("L").getextrema()[0] < 128

    cli("sample", tmp_path / "model", "--out", tmp_path / "samples", "--n", 2)
    assert (tmp_path / "samples" / "samples.json").exists()
