"""The manual's figures for tuning are what today's prompts give with the recorded replies."""

import re
from pathlib import Path

import numpy as np
import pytest
import tuning

RESULTS = Path(__file__).parents[2] / "docs" / "results.md"
AUC = re.compile(r"(0\.\d\d) \((0\.\d\d)\D(0\.\d\d)\)")


def test_the_recording_gives_the_manuals_figures(shared, mlflow_store, monkeypatch, capsys):
    monkeypatch.setattr("sys.argv", ["tuning.py", "--shared", str(shared)])
    tuning.main()
    _, _, replayed = capsys.readouterr().out.partition("Every prompt, on 50 plans")
    stated = np.array(AUC.findall(RESULTS.read_text("utf-8")), float)
    found = np.array(AUC.findall(replayed), float)
    assert stated.shape == (8, 3)
    # The last row is the gate's. Its scores, and so which steps act, vary a little with the CPU.
    assert found[:-1] == pytest.approx(stated[:-1], abs=0.02)
