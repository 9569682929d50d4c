import pytest

from spin_dspy.modules.misses import looks_like_a_miss
from spin_dspy.program import Spin
from spin_dspy.scorers.cascade import Rule
from spin_dspy.scorers.linear.outputs import AnswerScorer
from support.gate_runs import APOLOGY, plant_run, record

MISSES = [
    {"output": None},
    {"output": " \n"},
    {"output": "[]"},
    {"output": "null"},
    {"output": '{"error": "no such pump"}'},
    {"output": "96 readings", "error": "timed out"},
    {"output": "96 readings", "state": "skipped"},
    {"output": "The readings", "expected_output": "The readings", "tool": "none"},
]


@pytest.fixture
def spin(gate, output_gate):
    spin = Spin()
    spin.gate, spin.output_gate, spin.rule = gate, output_gate, Rule(decider="gate", threshold=0.4)
    return spin


@pytest.fixture
def review(spin):
    return spin.review


@pytest.fixture
def goes_on(spin):
    return spin.should_go_on


@pytest.fixture
def run():
    """A query that needs only the first of its three steps."""
    return plant_run("feed valve", "speed", 1)


@pytest.fixture
def with_retry(run):
    return [*run.steps[:2], record(3, run.steps[0].task + " from the backup"), record(4, "Report")]


def ended(step, **fields):
    return step.model_copy(update=fields)


@pytest.mark.parametrize(
    "output",
    [
        "0",
        "No anomalies were found.",
        "The pump failed twice in May.",
        "Pump 3 was unavailable for 4 hours in March.",
        "Alarm 12 reads: sensor not found.",
        "None",
        '[{"job": 7, "error": "disk full"}]',
        "Error rates are below 1%.",
        '{"error": null, "readings": [1, 2]}',
    ],
)
def test_bad_news_is_not_a_miss(output):
    assert not looks_like_a_miss(record(1, "Check the pump", output))


@pytest.mark.parametrize("miss", MISSES)
def test_a_miss_is_never_taken_for_an_answer(review, run, miss):
    missed = ended(run.steps[0], **miss)
    assert looks_like_a_miss(missed)
    assert review(run.query, run.steps, [missed]).probability in (0, None)
    assert "answer the query" not in review(run.query, run.steps, [missed]).rationale


def test_an_apology_is_no_answer(review, run):
    verdict = review(run.query, run.steps, [ended(run.steps[0], output=APOLOGY)])
    assert verdict.probability == 0


@pytest.mark.parametrize("covered_at", [1, 2, 3])
def test_it_stops_when_the_answer_arrives_and_not_before(review, goes_on, covered_at):
    run = plant_run("feed valve", "speed", covered_at)
    judged = [review(run.query, run.steps, run.steps[:k]) for k in range(covered_at + 1)]
    assert [each.stop for each in judged] == [False] * covered_at + [True]
    assert judged[-1].probability > 0.5
    assert not goes_on(run.query, run.steps, run.steps[:covered_at])


@pytest.mark.parametrize("output", ["[]", APOLOGY])
def test_it_goes_on_after_a_step_that_gave_no_result(review, goes_on, run, output):
    seen = (run.query, run.steps, [ended(run.steps[0], output=output)])
    assert (review(*seen).stop, goes_on(*seen)) == (False, True)
    assert review(*seen).rationale.endswith("no result, and step 2 may help")


@pytest.mark.parametrize("finished", [1, 2])
def test_it_does_not_stop_where_an_answer_is_unlikely(review, run, monkeypatch, finished):
    monkeypatch.setattr(AnswerScorer, "__call__", lambda *_: [0.03])
    verdict = review(run.query, run.steps, run.steps[:finished])
    assert (verdict.stop, verdict.probability) == (False, 0.03)
    assert verdict.rationale == f"an answer is unlikely so far, and step {finished + 1} may help"


def test_it_never_stops_on_an_error_which_the_caller_may_retry(review, run):
    failed = ended(run.steps[0], error="connection refused")
    assert not review(run.query, run.steps, [failed]).stop


def test_it_goes_on_until_a_second_try_gives_the_result(review, goes_on, run, with_retry):
    outputs = [APOLOGY, "[]", run.steps[0].output]
    assert [goes_on(run.query, with_retry, outputs[:k]) for k in (1, 2, 3)] == [True, True, False]
    assert review(run.query, with_retry, outputs).stop


def test_a_second_try_is_not_run_after_a_success(goes_on, run, with_retry):
    assert not goes_on(run.query, with_retry, run.steps[:1])


def test_steps_that_finish_out_of_order_count_from_the_first(review):
    run = plant_run("feed valve", "speed", 2)
    first, second, _ = run.steps
    assert not review(run.query, run.steps, [second]).stop
    running = ended(first, state="running")
    assert not review(run.query, run.steps, [running, second]).stop
    assert review(run.query, run.steps, [second, first]).stop


def test_an_unfamiliar_run_always_goes_on(review, goes_on):
    steps = [record(1, "Find a recipe for soup", "Boil two leeks."), record(2, "Write a list")]
    seen = ("Find a recipe for soup", steps, steps[:1])
    stop, reason = review(*seen).stop, review(*seen).rationale
    assert not stop
    assert "unfamiliar" in reason
    assert goes_on(*seen)


def test_a_huge_output_is_judged_by_its_start(review, run):
    start = run.steps[0].output + " 4.2" * 200
    short, huge = ([ended(run.steps[0], output=start + " 4.2" * more)] for more in (0, 5_000_000))
    judged = review(run.query, run.steps, huge)
    assert judged == review(run.query, run.steps, short)
