import json
import logging
import zlib
from dataclasses import asdict, replace

import numpy as np
import pytest

import spin_dspy
from spin_dspy.data.prefixes import as_planned, to_dataset, to_examples
from spin_dspy.data.splits import question_key, split
from spin_dspy.errors import InputError
from spin_dspy.lm.usage import metered
from spin_dspy.modules.critic import Critic
from spin_dspy.modules.plan_critic import list_steps
from spin_dspy.optimizers.budget import shuffled_by_scenario
from spin_dspy.optimizers.evaluation import uncut
from spin_dspy.optimizers.examples import goal_examples
from spin_dspy.optimizers.jobs import compile_program, estimate
from spin_dspy.optimizers.measures import measure
from spin_dspy.optimizers.options import Options
from spin_dspy.optimizers.table import cut_runs
from spin_dspy.optimizers.variants import PLAN_DEMOS
from spin_dspy.scorers.encoder import Encoder, Reading
from support.critics import answering, draft_of, guesses, knows_the_sample, sample_runs
from support.models import ScriptedEngine, scripted

pytestmark = pytest.mark.usefixtures("middling_gate")

KNOWING = scripted(answering(knows_the_sample))
PURE = Options(KNOWING, gate=False, max_calls=450)


@pytest.fixture(scope="module")
def pure(middling_gate):
    return compile_program(sample_runs(), PURE)


@pytest.mark.slow
def test_the_best_variant_on_validation_is_kept(pure):
    report = pure[0].report
    rows = {row["name"]: row for row in report.table}
    assert report.chosen != "zero-shot"
    assert (rows[report.chosen]["waste_removed"], rows[report.chosen]["premature"]) == (1, 0)
    assert "zero-shot" in report.dropped
    wanted = {"whole plan", "stop after 3", "stop at the first repeat", "oracle"}
    assert wanted <= rows.keys()
    assert rows[report.chosen]["calls_per_plan"] <= 1


@pytest.mark.slow
def test_the_estimate_bounds_the_calls(pure):
    bound = estimate(sample_runs(), PURE).calls
    assert 0.3 * bound < pure[0].report.usage["calls"] <= bound <= PURE.max_calls


def test_nothing_of_a_test_scenario_reaches_any_program():
    runs = sample_runs()[:80]
    options = Options(KNOWING, optimizers=("labeled", "bootstrap", "nearest"), simulator="nearest")
    program, variants = compile_program(runs, options)
    train, _, test = split(runs)
    assert any(variant.program.memory for variant in variants)
    for each in (program, *(variant.program for variant in variants)):
        saved = json.dumps(each.dump_state())
        if each.origin.variant != "plan":  # which is untuned
            assert any(json.dumps(run.query) in saved for run in train)
        for run in test:
            assert json.dumps(run.query) not in saved
            assert run.scenario not in saved
            assert question_key(run.query) not in saved


@pytest.mark.slow
def test_every_variant_gives_the_same_prompt_after_loading(pure):
    run = next(run for run in split(sample_runs()).test if len(run.steps) > 2)

    def last_prompt(program):
        with metered() as meter:
            program(query=run.query, draft=draft_of(run))
        return meter.last_exchange

    for variant in pure[1]:
        variant.program.save("spin.json")
        assert last_prompt(spin_dspy.load("spin.json", KNOWING)) == last_prompt(variant.program)


def assert_agrees_with_calls(program):
    runs = shuffled_by_scenario(uncut(split(sample_runs()).test))[: program.report.test_runs]
    with metered() as meter:
        results = [program(query=run.query, draft=as_planned(run.steps)) for run in runs]
    kept = [{step.number for step in result.steps} for result in results]
    called = {**asdict(measure(runs, kept)), "calls_per_plan": meter.usage.calls / len(runs)}
    assert called.items() <= program.report.evidence["measures"].items()


@pytest.mark.slow
def test_the_table_agrees_with_really_calling_the_program(pure):
    assert_agrees_with_calls(pure[0])


@pytest.mark.slow
def test_the_critic_is_asked_about_each_plan_once_and_no_output_is_saved_unless_it_helps():
    asked = []

    def recording(inputs):
        asked.append((inputs["query"], inputs["steps"], inputs["predictions"]))
        return knows_the_sample(inputs)

    runs = list({(run.query, list_steps(run.steps)): run for run in sample_runs()}.values())
    program, _ = compile_program(
        runs, Options(scripted(answering(recording)), optimizers=("plan",))
    )
    assert {policy.decider for policy in program.policies} == {"gate", "critic", "cascade"}
    assert len(asked) == len(set(asked)) > 100
    assert program.dump_state()["memory"] == []


def test_the_best_prompt_keeps_the_simulators_predictions_if_they_help():
    def needs_predictions(inputs):
        return knows_the_sample(inputs) if inputs["predictions"] else guesses(inputs)

    lm = scripted(answering(needs_predictions))
    options = Options(lm, optimizers=("plan",), gate=False, risk=0.1)
    program, _ = compile_program(sample_runs()[:80], options)
    assert program.report.chosen == "plan, with simulator"
    program.save("spin.json")
    run = next(r for r in split(sample_runs()).test if r.needed and len(r.needed) < len(r.steps))
    with metered() as meter:
        result = spin_dspy.load("spin.json", lm)(query=run.query, draft=draft_of(run))
    assert ({step.number for step in result.steps}, meter.usage.calls) == (run.needed, 1)


def test_labelled_demos_are_chosen_on_validation_and_the_untuned_prompt_is_always_tested():
    runs = sample_runs()[:120]
    helpful = goal_examples(split(runs).train)[0][PLAN_DEMOS].query  # of the second draw

    class Student(ScriptedEngine):
        def complete(self, request):
            taught = any(helpful in (message.text or "") for message in request.messages[:-1])
            return ScriptedEngine(answering(knows_the_sample if taught else guesses)).complete(
                request
            )

    options = Options(KNOWING.copy(engine=Student(None)), optimizers=("labeled",), simulator="off")
    program, _ = compile_program(runs, options)
    assert program.critic.state().demos[0]["query"] == helpful
    untuned, tuned, *_ = program.report.comparison["rows"]
    assert (untuned["name"], tuned["name"]) == ("plan", "labeled")
    assert untuned["figures"]["premature"]["value"] > tuned["figures"]["premature"]["value"] == 0
    assert "validation plans, against 1.00 for labeled" in untuned["why"]


@pytest.mark.slow
def test_another_model_draws_one_warning(pure, caplog):
    pure[0].save("spin.json")
    spin = spin_dspy.load("spin.json", scripted(answering(guesses), "scripted/other"))
    with caplog.at_level(logging.WARNING):
        for run in sample_runs()[:2]:
            spin(query=run.query, draft=draft_of(run))
    assert caplog.text.count("does not hold for scripted/other") == 1


@pytest.mark.slow
@pytest.mark.usefixtures("empty_reply_cache")
def test_a_prefix_is_simulated_once_for_all_variants():
    simulated = []

    def script(inputs, names):
        simulated.extend([inputs] * ("similar_steps" in inputs))
        return answering(guesses)(inputs, names)

    options = Options(
        scripted(script).copy(cache=True),
        optimizers=("zero-shot", "labeled"),
        simulator="model",
        max_calls=300,
    )
    _, variants = compile_program(sample_runs(), options)
    assert len(simulated) == len({str(inputs) for inputs in simulated}) > 0
    asked = [str(each.calls[0].prompt) for each in variants if each.program.settings.simulate]
    assert asked and all(" (step accomplished)" in prompt for prompt in asked)
    assert sum(" simulator" in variant.name for variant in variants) == 1
    assert all(inputs["similar_steps"].count(" -> ") == 5 for inputs in simulated)


@pytest.mark.slow
def test_a_small_model_is_tuned_as_a_prefix_critic_and_never_cuts_on_a_no(monkeypatch):
    monkeypatch.setattr(Options, "capable", False)
    program, _ = compile_program(
        sample_runs(), Options(KNOWING, optimizers=("labeled",), gate=False)
    )
    assert isinstance(program.critic, Critic) and not program.critic.brief
    assert program.report.evidence["measures"]["waste_removed"] == 1
    cuts = cut_runs(program, split(sample_runs()).test)
    verdicts = [verdict for each in cuts.selections for verdict in each.verdicts]
    assert all(verdict.can_answer_now for verdict in verdicts if verdict.stop)


@pytest.mark.slow
def test_a_strong_critic_is_asked_only_where_the_gate_is_unsure(monkeypatch):
    needed = {(run.query, list_steps(run.steps)): run.needed for run in sample_runs()}

    def unsure_of_some(encoder, query, steps, context):
        wanted = needed[query, list_steps(steps)] or range(99)
        unsure = zlib.crc32(list_steps(steps).encode()) % 10 < 3
        scores = [0.4 if unsure else 0.999 if s.number in wanted else 0.001 for s in steps]
        return Reading(scores, scores, np.zeros((len(steps), 2)))

    monkeypatch.setattr(Encoder, "read", unsure_of_some)
    options = Options(KNOWING, optimizers=("plan",), call_price=0.1)
    program, _ = compile_program(sample_runs(), options)
    table = {row["name"]: row for row in program.report.table}
    cascade = table[program.report.chosen_row]
    assert program.report.chosen_row == "gate + plan"
    assert cascade["waste_removed"] > table["gate alone"]["waste_removed"]
    assert 0 < cascade["critic_share"] < 0.4
    assert_agrees_with_calls(program)


@pytest.mark.slow
@pytest.mark.parametrize("optimizer", ["mipro", "gepa"])
def test_instruction_optimizers_use_the_teacher_within_the_budget(optimizer):
    """The student is right only once it is given the teacher's instructions."""
    heard = []

    def teach(inputs, names):
        heard.append(inputs)
        if "verdicts" in names:
            return answering(knows_the_sample)(inputs, names)
        return dict.fromkeys(names, "Mind the steps to come.")

    class Student(type(KNOWING.engine)):
        def complete(self, request):
            taught = "Mind the steps" in request.system
            self.script = answering(knows_the_sample if taught else guesses)
            return super().complete(request)

    options = Options(
        KNOWING.copy(engine=Student(None)),
        teacher=scripted(teach, "scripted/teacher"),
        optimizers=(optimizer,),
        gate=False,
        simulator="nearest",
        max_calls=900,
    )
    program, _ = compile_program(sample_runs(), options)
    assert "Mind the steps" in program.critic.state().instructions
    assert program.report.evidence["measures"]["waste_removed"] == 1
    assert program.report.usage["calls"] <= estimate(sample_runs(), options).calls
    if optimizer == "gepa":
        feedback = " ".join(inputs.get("attempts", "") for inputs in heard)
        assert "Premature stop" in feedback or "Missed stop" in feedback


@pytest.mark.slow
@pytest.mark.parametrize("module", ["planner", "repair", "simulator"])
def test_other_modules_compile_and_survive_saving(module):
    options = Options(KNOWING, module=module, optimizers=("labeled", "bootstrap", "nearest"))
    program, variants = compile_program(sample_runs(), options)
    assert program.report.usage["calls"] <= estimate(sample_runs(), options).calls <= options.budget
    assert [row["name"] for row in program.report.table] == [*options.optimizers, "zero-shot"]
    for variant in variants:
        variant.program.save("spin.json")
        state = spin_dspy.load("spin.json").dump_state()[module]
        assert state == variant.module.state().model_dump()
        assert state["demos"] or state["pool"] or variant.name == "zero-shot"


@pytest.mark.parametrize(
    ("runs", "options", "message"),
    [
        (lambda runs: [replace(r, label=None) for r in runs], {}, "spin-dspy label"),
        (list, {"max_calls": 20}, "raise --max-calls to about"),
        (list, {"max_calls": 0}, "a budget of 0 model calls"),
        (list, {"risk": 2.0}, "above 0 and below 1"),
        (list, {"optimizers": ("gate",), "gate": False}, "neither --no-gate"),
    ],
)
def test_what_cannot_work_is_refused_before_any_call(runs, options, message):
    with pytest.raises(InputError, match=message):
        estimate(runs(sample_runs()), Options(KNOWING, **options))


@pytest.mark.slow
def test_one_example_for_each_prefix():
    run = next(run for run in sample_runs() if (run.covered_at, len(run.steps)) == (2, 3))
    dataset, examples = to_dataset([run]), to_examples([run])
    assert list(dataset["can_answer_now"]) == [False, True, True]
    assert [example.toDict() for example in examples] == dataset.to_list()
    assert "can_answer_now" not in examples[0].inputs()
    assert run.steps[2].task in examples[1].steps_to_come
