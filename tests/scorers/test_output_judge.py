import numpy as np
import pytest

from spin_dspy.optimizers.training import output_judge as training
from spin_dspy.scorers.output_judge import WEIGHTS_FILE, JudgeWeights, in_doubt, result_probability
from support.gate_runs import APOLOGY, record

NO_RESULTS = [
    APOLOGY,
    "I'm sorry, I was unable to read the gauge.",
    "I can't help with payroll questions.",
    "Could you tell me which kiln you mean?",
    "Error: the connection to the historian timed out",
    '{"status": "error", "message": "could not open the table"}',
    "The trend cannot be computed because the file does not exist.",
]
RESULTS = [
    "Pump 3 was unavailable for 4 hours in March.",
    "No anomalies were found.",
    "The pump failed twice in May.",
    "Error rates are below 1%.",
    '{"error": null, "readings": [1, 2]}',
    "320 litres",
    "Kiln 2",
    "17",
]


def judged(output, **fields):
    return record(1, "Check the pump", output, **fields)


@pytest.mark.parametrize("output", NO_RESULTS + RESULTS)
def test_outputs_that_it_was_not_trained_on(output):
    assert output not in {written.text for written in training.written_outputs()}
    assert in_doubt(judged(output)) == (output in NO_RESULTS)


def test_an_error_or_an_empty_output_scores_0_whatever_its_words():
    assert result_probability(judged("320 litres", error="timed out")) == 0
    assert result_probability(judged("[]")) == 0


@pytest.mark.parametrize("output", ["\ud800 5 bar", "\x00", "温度 20", "4.2 " * 1_000_000], ids=len)
def test_any_text_gets_a_probability(output):
    assert 0 < result_probability(judged(output)) < 1


def test_the_weights_are_small():
    assert WEIGHTS_FILE.stat().st_size < 400_000


def test_the_shipped_weights_come_from_the_written_outputs_and_training_scenarios_alone(shared):
    real = training.real_outputs(training.executed_runs(shared, "training"))
    fitted = training.fit(training.written_outputs() + real)
    shipped = JudgeWeights.model_validate_json(WEIGHTS_FILE.read_bytes())
    np.testing.assert_allclose(fitted.weights, shipped.weights, atol=2)
