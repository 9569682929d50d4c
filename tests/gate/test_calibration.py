import numpy as np
import pytest

from spin_dspy.errors import InputError
from spin_dspy.optimizers.calibration import calibrate, require_support, scenarios_needed
from support.gate_runs import bare_run


def scenarios(count):
    return [bare_run(3, 2, scenario=str(number)) for number in range(count)]


@pytest.mark.parametrize(("risk", "needed"), [(0.02, 49), (0.05, 19), (0.1, 9), (0.03, 33)])
def test_a_stop_is_allowed_from_exactly_the_scenarios_needed(risk, needed):
    assert scenarios_needed(risk) == needed
    assert 0.4 < calibrate(scenarios(needed), [[0.4, 0.9]] * needed, risk) < 0.401
    assert calibrate(scenarios(needed - 1), [[0.4, 0.9]] * (needed - 1), risk) > 1


@pytest.mark.parametrize("risk", [0, 1, -0.1, 2, float("nan")])
def test_a_risk_must_be_a_share(risk):
    with pytest.raises(InputError, match="above 0 and below 1"):
        scenarios_needed(risk)


def test_the_threshold_is_the_lowest_that_the_risk_allows():
    scores = [[number / 100, 1.0] for number in range(29)]
    # 0.1 * 30 - 1 leaves room for two lost scenarios, those scored 0.28 and 0.27.
    assert 0.26 < calibrate(scenarios(29), scores, 0.1) < 0.261


def test_a_run_counts_as_its_share_of_its_scenario():
    runs = scenarios(14) + [bare_run(3, 2, scenario="0")] * 3
    scores = [[0.1]] * 14 + [[0.9], [0.8], [0.7]]
    assert 0.7 < calibrate(runs, scores, 0.1) < 0.701  # room for half a scenario


def test_cut_and_uncovered_plans_neither_calibrate_nor_count():
    others = [bare_run(3, 2, scenario="cut", already_cut=True), bare_run(3, None, scenario="open")]
    assert calibrate(scenarios(9) + others, [[0.2]] * 9 + [[0.9]] * 2, 0.1) < 0.201
    with pytest.raises(InputError):
        require_support(scenarios(8) + others, 0.1)


def test_a_certain_wrong_score_means_never_and_a_zero_never_stops():
    assert calibrate(scenarios(9), [[1.0]] * 9, 0.1) > 1
    assert calibrate(scenarios(9), [[0.0]] * 9, 0.1) > 0


def test_too_few_scenarios_says_which_risk_they_support():
    with pytest.raises(InputError, match=r"needs 49 .* have 30\..* 19 more.* 0\.033"):
        require_support(scenarios(30), 0.02)
    require_support(scenarios(30), 0.033)


@pytest.mark.parametrize("risk", [0.02, 0.05, 0.1])
def test_the_expected_loss_is_just_within_the_risk(risk):
    # With uniform scores, a threshold's loss on a new scenario is exactly 1 - threshold.
    random, runs = np.random.default_rng(0), scenarios(120)
    losses = [1 - calibrate(runs, random.random((120, 1)).tolist(), risk) for _ in range(400)]
    assert risk - 0.012 < np.mean(losses) <= risk + 0.002
