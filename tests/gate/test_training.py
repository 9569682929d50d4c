from dataclasses import replace

import pytest

from spin_dspy.data.logs import read_logs
from spin_dspy.data.runs import Label
from spin_dspy.data.splits import fold_of
from spin_dspy.errors import InputError
from spin_dspy.optimizers import gate_fitting as gate_examples
from spin_dspy.optimizers.gate_training import (
    GateTrainer,
    output_gate_from,
    score,
)
from spin_dspy.optimizers.measures import auc
from support.gate_runs import bare_run, plant_run, plant_runs


def as_needed(scored):
    return [[1, *(1 - covers for covers in each.scores)] for each in scored]


def test_out_of_fold_scores_come_in_order_and_rank_well(scored):
    runs = plant_runs()
    assert [each.run for each in scored] == runs
    assert auc(runs, as_needed(scored)) > 0.95


def test_nothing_of_a_held_out_scenario_reaches_the_gate():
    runs = plant_runs()[:18]
    held_out = {runs[0].scenario, runs[7].scenario}
    relabelled = [replace(run, label=Label(3)) if run.scenario in held_out else run for run in runs]
    assert GateTrainer(runs).fit(held_out) == GateTrainer(relabelled).fit(held_out)
    assert GateTrainer(runs).fit().scorer != GateTrainer(relabelled).fit().scorer


def test_the_order_of_the_logs_does_not_change_the_scorer():
    runs = plant_runs()[:9]
    assert GateTrainer(runs).fit().scorer == GateTrainer(runs[::-1]).fit().scorer


def test_a_variation_keeps_a_label_that_follows_from_the_logged_one():
    first, second = plant_run("feed pump", "speed", 1), plant_run("air dryer", "current", 2)
    examples = gate_examples.examples_from([first, second])
    (asks_more,) = (e for e in examples if e.query.startswith(f"{first.query} Detect anomalies"))
    assert asks_more.needed == 2
    (both,) = (example for example in examples if len(example.scenarios) == 2)
    assert both.needed == 3
    assert [step.number for step in both.steps] == list(range(1, len(both.steps) + 1))


@pytest.mark.parametrize(
    ("runs", "cause"),
    [
        ([], "where to stop"),
        ([bare_run(3, 3), bare_run(2, None)], "where to stop"),
        ([bare_run(3, 1), bare_run(1, 1)], "when to go on"),
        ([bare_run(3, 2)], "more scenarios"),
    ],
)
def test_labels_that_teach_nothing_are_refused(runs, cause):
    with pytest.raises(InputError, match=cause):
        GateTrainer(runs).out_of_fold()


def test_a_sample_of_large_logs_spreads_over_scenarios_and_prefers_uncut_plans(monkeypatch):
    monkeypatch.setattr(gate_examples, "MAX_SAMPLED_STEPS", 30)
    runs = [
        bare_run(3, 2, scenario=str(scenario), already_cut=copy < 8)
        for scenario in range(10)
        for copy in range(10)
    ]
    chosen = gate_examples.sample(runs)
    assert [run.scenario for run in chosen] == list("0123456789")
    assert not any(run.already_cut for run in chosen)


def test_the_output_gate_needs_enough_answers():
    assert output_gate_from(GateTrainer(plant_runs()[:20]).out_of_fold()) is None


def test_the_output_gate_never_reads_a_grade(scored):
    def graded(run):
        grade = "accomplished" if run.answered_at else "not accomplished"
        return replace(run, steps=[step.model_copy(update={"grade": grade}) for step in run.steps])

    with_grades = [each._replace(run=graded(each.run)) for each in scored]
    assert output_gate_from(with_grades) == output_gate_from(scored)


def test_on_real_plans_the_gate_ranks_new_scenarios_and_knows_a_new_domain(shared):
    runs = read_logs(shared / "assetopsbench" / "plan" / "[BASE]Model_22").runs
    gate = GateTrainer([run for run in runs if fold_of(run.scenario, 3)]).fit()
    new = [score(gate, run) for run in runs if not fold_of(run.scenario, 3)]
    new_runs = [each.run for each in new]
    by_position = auc(new_runs, [range(len(run.steps), 0, -1) for run in new_runs])
    assert auc(new_runs, as_needed(new)) > by_position + 0.15
    assert sum(each.unfamiliar for each in new) <= 0.1 * len(new)
    transformers = read_logs(shared / "smartgrid" / "plan_execute").runs
    assert sum(score(gate, run).unfamiliar for run in transformers) >= 0.8 * len(transformers)
