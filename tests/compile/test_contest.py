"""Who ends up deciding. The critics and the gate are scripted, so this tests only the wiring."""

import logging
import re
import zlib
from dataclasses import replace

import dspy
import pytest

import spin_dspy
from spin_dspy.data.prefixes import to_dataset, to_plan_examples
from spin_dspy.data.splits import split
from spin_dspy.lm.usage import metered
from spin_dspy.optimizers.measures import measure
from spin_dspy.optimizers.table import cut_runs
from spin_dspy.scorers.gate import Gate
from support.critics import answering, draft_of, knows_the_sample, sample_runs
from support.models import scripted

pytestmark = pytest.mark.usefixtures("middling_gate")

KNOWING = scripted(answering(knows_the_sample))
UNSEEN = split(sample_runs()).test
FEW = sample_runs()[:100]


def luck(steps):
    return zlib.crc32(repr([step.task for step in steps]).encode()) % 100


class Oracle(dspy.Module):
    """Right, but for `errs` plans in 100, where it names only the first step."""

    def __init__(self, errs=0):
        super().__init__()
        self.errs = errs
        self.needed = {(r.query, *(s.task for s in r.steps)): r.needed for r in sample_runs()}

    def forward(self, query, steps):
        assert not hasattr(steps[0], "output")
        needed = self.needed[query, *(step.task for step in steps)] or range(1, len(steps) + 1)
        return dspy.Prediction(goals=[1] if luck(steps) < self.errs else list(needed))


class Random(dspy.Module):
    def forward(self, query, steps):
        return dspy.Prediction(goals=[luck(steps) % len(steps) + 1])


def compiled(runs=None, **options):
    options = {"lm": KNOWING, "optimizers": [], "track": False, **options}
    return spin_dspy.compile(sample_runs() if runs is None else runs, **options)


def on_unseen(spin, runs=UNSEEN):
    return measure(runs, cut_runs(spin, runs).kept)


@pytest.fixture(scope="module")
def gate_alone(middling_gate):
    return compiled()


@pytest.fixture(scope="module")
def with_oracle(middling_gate):
    return compiled(critics={"random": Random(), "oracle": Oracle()})


def test_an_oracle_is_picked_and_removes_the_waste(with_oracle):
    assert with_oracle.report["chosen"] == "oracle"
    assert "The critic (oracle) decides" in str(with_oracle.report)
    assert on_unseen(with_oracle).waste_removed >= 0.95
    assert on_unseen(with_oracle).premature == 0
    names = {row["name"] for row in with_oracle.report["table"]}
    assert {"gate alone", "oracle, calibrated", "gate + oracle"} <= names


def test_with_a_critic_that_errs_the_risk_holds_and_the_gate_is_not_outdone(gate_alone):
    erring, alone = on_unseen(compiled(critics={"erring": Oracle(errs=5)})), on_unseen(gate_alone)
    assert erring.waste_removed >= alone.waste_removed
    assert erring.premature <= max(alone.premature, 1 / len(UNSEEN) + 0.005)


def test_compiling_the_gate_alone_calls_no_model(gate_alone):
    assert gate_alone.report["usage"]["calls"] == 0


def test_a_compiled_program_takes_a_plan_whose_agent_its_logs_lacked(gate_alone):
    run = UNSEEN[0]
    steps = [*run.steps[:-1], run.steps[-1].model_copy(update={"agent": "Password Desk"})]
    draft = [step.model_dump(include={"task", "agent", "depends_on"}) for step in steps]
    with metered() as meter:
        result = gate_alone(query=run.query, draft=draft)
    assert [step.agent for step in result.plan.steps] == [step.agent for step in steps]
    assert meter.usage.calls == 0


def test_with_a_random_critic_the_gate_decides(gate_alone):
    spin = compiled(critics={"random": Random()})
    assert (spin.report["chosen"], spin.policy) == ("gate", gate_alone.policy)
    assert "did not clearly beat it" in spin.report["decision"]


@pytest.mark.slow
def test_a_high_price_for_calls_leaves_it_to_the_gate():
    assert compiled(FEW, optimizers=["plan"], risk=0.05).report["chosen"] == "plan"
    assert compiled(FEW, optimizers=["plan"], risk=0.05, call_price=50).report["chosen"] == "gate"


def test_a_critic_that_errs_too_often_decides_nothing_and_compile_says_what_would_let_it():
    options = {"critics": {"erring": Oracle(errs=15)}, "gate": False}
    spin = compiled(risk=0.05, **options)
    assert on_unseen(spin, sample_runs()).steps_saved == 0
    assert on_unseen(spin.with_settings(ask_critic="always")).steps_saved > 0
    risk = float(re.search(r"too many to certify 5.0%: pass --risk (0\.\d+)", str(spin.report))[1])
    heeded = compiled(risk=risk, **options)
    assert on_unseen(heeded) == on_unseen(spin.with_settings(ask_critic="always"))


def test_a_program_that_saves_nothing_says_so_and_calls_nobody(caplog):
    def keeps_all(inputs):
        return list(range(1, len(inputs["steps"].splitlines()) + 1))

    with caplog.at_level(logging.WARNING):
        spin = compiled(
            FEW, lm=scripted(answering(keeps_all)), optimizers=["plan"], gate=False, risk=0.05
        )
    assert "saves nothing" in caplog.text
    with metered() as meter:
        assert not spin(query=UNSEEN[0].query, draft=draft_of(UNSEEN[0])).skipped
    assert meter.usage.calls == 0


def test_a_clear_loser_is_dropped_early(with_oracle):
    report = with_oracle.report
    assert report["dropped"] == ["random"]
    assert report["variants"]["random"]["validation_plans"] == 15
    assert "test_premature" not in report["variants"]["random"]


def test_a_step_that_the_critic_calls_needed_is_never_skipped_in_its_name(with_oracle):
    program = with_oracle.deepcopy()
    program.policies = [program.policy.model_copy(update={"threshold": 1.0})]
    assert on_unseen(program).premature == 0


@pytest.mark.parametrize("count", [1, 12, 60])
def test_with_few_scenarios_the_gate_is_no_looser_than_shipped(count):
    report = compiled(sample_runs()[:count], optimizers=None if count == 1 else []).report
    assert 0 < report["rule"]["threshold"] <= Gate.of().encoder.threshold
    assert report["rule"]["risk"] is None
    assert "too few for 2.0%: label about" in report["promise"]


@pytest.mark.parametrize("gate", [True, False])
def test_on_few_scenarios_no_critic_decides_until_the_risk_that_compile_names_is_asked_for(gate):
    runs, options = sample_runs()[:50], {"critics": {"oracle": Oracle()}, "gate": gate}
    spin = compiled(runs, **options)
    assert not any(policy.asks_critic or policy.risk for policy in spin.policies)
    risk = float(re.search(r"more scenarios, or pass --risk (0\.\d+)", str(spin.report))[1])
    certified = compiled(runs, risk=risk, **options)
    assert {policy.risk for policy in certified.policies} == {risk}
    assert any(policy.asks_critic for policy in certified.policies)


def test_a_critic_that_replaces_the_certified_one_can_only_save_steps(with_oracle):
    with_oracle.replace(critic=spin_dspy.load().critic).save("spin.json")
    swapped = spin_dspy.load("spin.json", KNOWING, critic=Random())
    by_gate = on_unseen(swapped.with_settings(ask_critic="never"))
    assert swapped.policy.risk is None
    assert on_unseen(swapped).steps_saved <= by_gate.steps_saved
    assert on_unseen(swapped).premature <= by_gate.premature


def test_a_program_keeps_its_risk_when_a_setting_changes_who_decides(with_oracle):
    changes = {"gate": {"ask_critic": "never"}, "critic": {"ask_critic": "always"}}
    for decider, change in [*changes.items(), ("critic", {"use_gate": False})]:
        policy = with_oracle.with_settings(**change).policy
        assert (policy.decider, policy.risk) == (decider, 0.02)


@pytest.mark.slow
def test_the_gate_adapts_to_the_logs_but_learns_nothing_of_a_test_scenario(gate_alone):
    relabelled = [
        replace(run, label=type(run.label)(1)) if run in UNSEEN else run for run in sample_runs()
    ]
    assert compiled(relabelled).dump_state() == gate_alone.dump_state()
    # Here the first two steps are always needed, whatever the query.
    habit = [replace(r, label=type(r.label)(min(2, len(r.steps)))) for r in sample_runs()]
    assert compiled(habit).gate.adaptation is not None


def test_scenarios_that_the_gate_was_trained_on_neither_calibrate_nor_test(monkeypatch):
    monkeypatch.setattr(type(Gate.of().encoder), "was_trained_on", lambda *_: True)
    report = compiled().report
    assert (report["rule"]["risk"], report["test_runs"]) == (None, 0)


def test_the_report_has_two_tables_and_stars_the_winner_of_each(with_oracle):
    prompts, _, deciders = str(with_oracle.report).partition("Who decides, and why?")
    assert prompts.startswith("Which prompt is best?")
    assert "\n* oracle " in prompts
    assert f"\n* {with_oracle.report['chosen_row']} " in deciders
    assert re.search(
        r"gate alone .*\n +removed \d+% of the waste in \d+ calibration plans", deciders
    )


@pytest.mark.slow
def test_a_critic_that_looks_better_than_the_winner_is_told_why_it_lost():
    text = str(compiled(critics={"erring": Oracle(errs=15)}).report)
    why = r"lost a needed step in [\d.]+% of \d+ calibration plans, above your 2%"
    assert re.search(rf"erring, at its word .*\n +{why}", text)


def test_progress_is_shown_unless_the_caller_has_set_a_level(capsys, monkeypatch):
    ours = logging.getLogger("spin_dspy")
    monkeypatch.setattr(ours, "propagate", False)
    monkeypatch.setattr(ours, "handlers", [])
    for level, shown in ((logging.NOTSET, True), (logging.WARNING, False)):
        monkeypatch.setattr(ours, "level", level)
        ours.setLevel(level)
        compiled(FEW[:5])
        assert ("Fitting the gate" in capsys.readouterr().err) is shown
        assert (ours.level, ours.handlers) == (level, [])


def test_a_budget_too_small_to_calibrate_a_critic_is_named_as_the_reason():
    report = compiled(optimizers=["plan"], max_calls=40).report
    assert report["chosen"] == "gate"
    assert "raise --max-calls" in report["decision"]
    assert report["evidence"]["runs"] > report["test_runs"]


def test_a_users_own_critic_is_saved_by_name_and_never_as_code(with_oracle):
    with_oracle.save("spin.json")
    assert on_unseen(spin_dspy.load("spin.json", critic=Oracle())) == on_unseen(with_oracle)
    state = with_oracle.dump_state()
    state["critic"]["module"] = "not_imported"
    with pytest.raises(spin_dspy.InputError, match=r"your own Oracle.*critic="):
        spin_dspy.Spin().load_state(state)


@pytest.mark.slow
def test_instructions_and_optimizer_objects_compete_and_a_bases_instructions_are_kept():
    base = spin_dspy.load()
    base.critic = base.critic.with_instructions("Mind the goals.")
    optimizers = [dspy.LabeledFewShot(k=2)]
    spin = compiled(FEW, critics={"terse": "Name the goals."}, optimizers=optimizers, max_calls=400)
    assert [name for name in spin.report["variants"] if "simulator" not in name] == [
        "terse",
        "terse + LabeledFewShot",
        "LabeledFewShot",
        "plan",
    ]
    assert spin.critic.instructions == "Name the goals."
    assert (
        compiled(FEW, base=base, optimizers=["labeled"], max_calls=300).critic.instructions
        == "Mind the goals."
    )


def with_lists_as_drafts(runs):
    tasks = ([step.task for step in run.steps] for run in runs)
    return [
        dspy.Example(query=run.query, draft=draft, covered_at=run.covered_at)
        for run, draft in zip(runs, tasks, strict=True)
    ]


@pytest.mark.slow
@pytest.mark.parametrize("form", [to_plan_examples, to_dataset, with_lists_as_drafts])
def test_as_a_teleprompter_on_examples_or_a_dataset(form):
    compiler = spin_dspy.SpinCompiler(optimizers=[], track=False)
    spin = compiler.compile(spin_dspy.Spin(), trainset=form(sample_runs()))
    assert spin.policy.risk == 0.02
    assert spin.report["evidence"]["measures"]["waste_removed"] > 0


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"optimizers": ["best"]}, "unknown optimizer 'best'"),
        ({"critics": {"mine": Oracle}}, "instance of a dspy.Module"),
        ({"critics": {"nearest": "Be brief."}}, "cannot be called"),
        ({"gate": False}, "nothing to compile"),
        ({"gate": "nowhere"}, "nowhere"),
    ],
)
def test_mistakes_get_a_message(options, cause):
    with pytest.raises(spin_dspy.InputError, match=cause):
        compiled(**options)
