"""Training the general gate: the split, the varied plans, and a short real run."""

import json
import logging
from random import Random

import numpy as np
import pytest

import spin_dspy
from spin_dspy.cli.main import main
from spin_dspy.data.sample import SAMPLE
from spin_dspy.optimizers.training.sets import read_cases
from spin_dspy.optimizers.training.variations import Variations
from spin_dspy.plan.graph import ancestors
from spin_dspy.scorers.encoder import (
    SHIPPED,
    Reading,
    as_arrays,
    lay_out,
    load_encoder,
    reading_from,
)
from support.critics import sample_runs

PARTS = ("training", "development", "sealed")


def test_no_scenario_or_sealed_query_is_in_two_parts(shared):
    parts = [read_cases(shared, part) for part in PARTS]
    scenarios = [{case.scenario for case in cases} for cases in parts]
    assert sum(map(len, scenarios)) == len(set.union(*scenarios))
    plans = [{(c.query, *(s.task for s in c.steps)) for c in cases} for cases in parts]
    assert plans[2] and not plans[0] & plans[2]


@pytest.mark.slow
def test_a_varied_plan_stays_a_dag_whose_needed_steps_hold_their_dependencies():
    cases = read_cases(None, "development")
    vary = Variations(cases, Random(0))
    for case in map(vary, cases):
        numbers = [step.number for step in case.steps]
        assert numbers == list(range(1, len(numbers) + 1))
        assert all(need < step.number for step in case.steps for need in step.depends_on)
        assert ancestors(case.steps, case.needed) <= case.needed <= set(numbers)


@pytest.fixture
def few_plans(monkeypatch):
    """Choosing a threshold on all of the project's development plans takes a minute."""
    pytest.importorskip("torch", reason="install the `train` extra")
    monkeypatch.setattr(
        "spin_dspy.optimizers.training.train.read_cases", lambda *part: read_cases(*part)[::40]
    )


@pytest.mark.slow
def test_fine_tuned_weights_compile_into_one_file(few_plans, capsys):
    assert main(["train", str(SAMPLE), "--out", "gate", "--batches", "2", "--json"]) == 0
    trained = json.loads(capsys.readouterr().out)
    assert trained["fingerprint"] != load_encoder().fingerprint
    assert trained["rows"]["Your logs"]["plans"] == trained["rows_before"]["Your logs"]["plans"]
    spin = spin_dspy.compile(SAMPLE, optimizers=[], gate="gate", track=False, out="spin.json")
    loaded = spin_dspy.load("spin.json")
    assert loaded.gate.fingerprint == trained["fingerprint"]
    run = sample_runs()[0]
    assert loaded.cut(run.query, run.steps).lifted == spin.cut(run.query, run.steps).lifted


@pytest.mark.slow
def test_quantizing_keeps_the_decisions(tmp_path):
    torch = pytest.importorskip("torch", reason="install the `train` extra")
    from spin_dspy.optimizers.training import export

    network, shipped = export.restore(SHIPPED), load_encoder()
    export.save(network, shipped.tokenizer, shipped.settings, tmp_path)
    cases = [case for case in read_cases(None, "development") if case.source == "development/fresh"]
    same = []
    for case in cases[::10]:
        quantized = load_encoder(tmp_path).read(case.query, case.steps)
        if isinstance(quantized, Reading):
            arrays = as_arrays(lay_out(shipped.tokenizer, case.query, case.steps))
            logits = network(*map(torch.from_numpy, arrays.values()))[0][0].detach().numpy()
            exact = reading_from(case.steps, logits, quantized.vectors)
            kept = [np.greater(each.needed, shipped.threshold) for each in (exact, quantized)]
            same.append(np.array_equal(*kept))
    assert len(same) >= 40
    assert np.mean(same) >= 0.9


@pytest.mark.slow
def test_an_interrupted_run_goes_on_to_the_same_weights(few_plans, monkeypatch, tmp_path, caplog):
    from spin_dspy.optimizers.training import fitting
    from spin_dspy.optimizers.training.train import retrain

    monkeypatch.setattr(fitting, "CHECKPOINT_EVERY", 2)
    monkeypatch.setattr(fitting, "BATCH", 2)
    whole = retrain(tmp_path / "whole", None, batches=4)
    loss, calls = fitting.batch_loss, iter(range(3))

    def interrupted(*arguments):
        if next(calls, None) is None:
            raise KeyboardInterrupt
        return loss(*arguments)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(fitting, "batch_loss", interrupted)
        retrain(tmp_path / "resumed", None, batches=4)
    with caplog.at_level(logging.INFO, "spin_dspy"):
        assert retrain(tmp_path / "resumed", None, batches=4).fingerprint == whole.fingerprint
    assert "going on from batch 2" in caplog.text
