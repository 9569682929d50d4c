from hypothesis import given
from hypothesis import strategies as st

from spin_dspy.scorers.cascade import Cascade
from spin_dspy.selection import Scores, select
from support.gate_runs import record

FORK = [record(1, "a"), record(2, "b", agent="Orders", after=[1]), record(3, "c", after=[1])]


@st.composite
def scored_plans(draw):
    numbers = range(1, draw(st.integers(1, 7)) + 1)
    steps = [record(n, "task", after=draw(st.sets(st.integers(0, n - 1))) - {0}) for n in numbers]
    return steps, Scores([draw(st.floats(0, 1)) for _ in numbers], "gate")


@given(scored_plans(), st.floats(0, 1), st.floats(0, 1))
def test_kept_sets_are_nested_never_empty_and_hold_their_dependencies(plan, one, other):
    more, fewer = (select(*plan, threshold).kept for threshold in sorted((one, other)))
    assert more >= fewer != set()
    assert all(fewer >= set(step.depends_on) for step in plan[0] if step.number in fewer)


def test_a_step_in_the_middle_is_skipped_with_a_reason_unless_it_is_never_skipped():
    scores = Scores([0.0, 0.01, 0.9], "gate")
    selection = select(FORK, scores, 0.5)
    assert selection.skipped == [2]
    assert "score 0.010" in selection.reason(2)
    assert [verdict.stop for verdict in selection.verdicts] == [False, False]
    assert selection.verdict_after({1, 3}).stop
    assert not select(FORK, scores, 0.5, never_skip=[" orders"]).skipped


def test_abstaining_keeps_every_step_at_any_threshold():
    assert not select(FORK, Scores.abstain(FORK, "unfamiliar", "Too long."), 1.0).skipped


def cascade_keeps(gate, critic):
    asked = []

    def ask_critic(*_):
        asked.append(True)
        return critic

    scores = Cascade(lambda *_: gate, ask_critic, low=0.1, high=0.9)("query", FORK)
    return sorted(select(FORK, scores, 0.9).kept), len(asked)


def test_the_cascade_asks_the_critic_only_where_the_gate_is_unsure_or_abstains():
    drops_2 = Scores([1, 0, 1], "critic")
    assert cascade_keeps(Scores([1, 0.95, 0.01], "gate"), drops_2) == ([1, 2], 0)
    assert cascade_keeps(Scores([1, 0.5, 0.01], "gate"), drops_2) == ([1, 3], 1)
    assert cascade_keeps(Scores.abstain(FORK, "unfamiliar", ""), drops_2) == ([1, 3], 1)
    down = Scores.abstain(FORK, "failure", "")
    assert cascade_keeps(Scores([1, 0.5, 0.01], "gate"), down) == ([1, 2, 3], 1)
