import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from spin_dspy import Agent, InputError, execute
from spin_dspy.data.logs import read_logs
from spin_dspy.data.readers.journal import EndEvent, read_journal
from spin_dspy.execution.journal import resumed_journal
from spin_dspy.execution.records import Unrestored
from support.execution import states, steps_of

PLAN = steps_of("read", ("order", 1), ("read", 2))
KILLED_IN_STEP_2 = """
import os, signal
from spin_dspy import Agent, execute
from support.execution import steps_of
agents = [
    Agent("read", "", lambda step, inputs: {"level": 7}),
    Agent("order", "", lambda step, inputs: os.kill(os.getpid(), signal.SIGKILL)),
]
execute(steps_of("read", ("order", 1), ("read", 2)), agents, query="q", journals="journals")
"""


@pytest.fixture
def killed():
    environment = {**os.environ, "PYTHONPATH": str(Path(__file__).parents[1])}
    assert (
        subprocess.run([sys.executable, "-c", KILLED_IN_STEP_2], env=environment).returncode == -9
    )
    return next(Path("journals").glob("*.jsonl"))


def resume(journal, seen, side_effects=True, **options):
    def call(step, inputs):
        seen.append((step.number, inputs))
        return "ok"

    agents = [Agent("read", "", call), Agent("order", "", call, side_effects=side_effects)]
    return execute(PLAN, agents, journals="journals", resume=journal.stem, **options)


@pytest.mark.slow
def test_a_killed_run_resumes_past_a_torn_line_without_repeating_a_step(killed):
    with killed.open("a") as file:
        file.write('{"event": "step", "number": 2, "sta')
    assert states(read_journal(killed)) == ["done", "running", "planned"]
    seen = []
    assert states(resume(killed, seen, side_effects=False)) == ["done"] * 3
    assert seen == [(2, {1: {"level": 7}}), (3, {2: "ok"})]
    assert states(read_journal(killed)) == ["done"] * 3
    resume(killed, seen)
    assert len(seen) == 2


def test_a_side_effect_in_flight_is_not_repeated_unasked(killed):
    seen = []
    with pytest.raises(InputError, match=r"step 2 .* may already have had its effect"):
        resume(killed, seen)
    assert states(resume(killed, seen, confirm=lambda step: False)) == ["done", "failed", "skipped"]
    assert not seen


@pytest.mark.slow
def test_a_side_effect_in_flight_is_repeated_once_confirmed(killed):
    killed.write_text(killed.read_text().rstrip())  # as an editor may save it
    assert states(resume(killed, [], confirm=lambda step: step.number == 2)) == ["done"] * 3
    assert states(read_journal(killed)) == ["done"] * 3


def test_a_live_run_cannot_be_resumed_beside_itself():
    def resume_own_run(step, inputs):
        return resume(next(Path("journals").glob("*.jsonl")), [])

    run = execute(steps_of("a"), [Agent("a", "", resume_own_run)], journals="journals")
    assert "still going on" in run.steps[0].error


def test_a_journal_is_private_to_its_owner():
    agents = [Agent("a", "", lambda step, inputs: "x")]
    path = execute(steps_of("a"), agents, journals="journals").journal
    assert (path.stat().st_mode & 0o777, path.parent.stat().st_mode & 0o777) == (0o600, 0o700)
    path.chmod(0o644)
    execute(steps_of("a"), agents, resume=path)
    assert path.stat().st_mode & 0o777 == 0o600


def test_no_key_or_password_that_a_failure_quotes_is_kept(monkeypatch):
    monkeypatch.setenv("TANK_API_KEY", "made-up-key")

    def call(step, inputs):
        if step.number == 1:
            raise OSError("postgresql://app:tiger@db/x is down")
        return {"error": "refused", "request": "/levels?key=made-up-key"}

    run = execute(steps_of("a", "a"), [Agent("a", "", call)], journals="journals")
    assert run.steps[0].error == "OSError: postgresql://app:[hidden]@db/x is down"
    for kept in (run.journal.read_text(), repr(run)):
        assert "made-up-key" not in kept and "tiger" not in kept


@pytest.mark.parametrize(
    "quoted",
    [
        "401 for url 'http://localhost/levels?api_key=made-up-secret&tank=2'",
        "no answer from host=db password=made-up-secret",
        "refused {'Authorization': 'Bearer made-up-secret'}",
    ],
)
def test_a_key_that_the_environment_lacks_is_hidden_in_an_error_too(quoted):
    run = execute(steps_of("a"), [Agent("a", "", lambda step, inputs: OSError(quoted))])
    assert run.steps[0].error == "OSError: " + quoted.replace("made-up-secret", "[hidden]")


def test_a_key_in_an_output_reaches_its_dependant_and_neither_the_result_nor_the_journal(
    monkeypatch,
):
    monkeypatch.setenv("TANK_API_KEY", "made-up-key")
    agents = [
        Agent("a", "", lambda step, inputs: {"login": "made-up-key"}),
        Agent("b", "", lambda step, inputs: inputs[1] == {"login": "made-up-key"}),
    ]
    run = execute(steps_of("a", ("b", 1)), agents, journals="journals")
    assert [step.output for step in run.steps] == [{"login": "[hidden]"}, True]
    assert "made-up-key" not in repr(run)
    with resumed_journal("journals", run.id) as journal:
        assert isinstance(journal.record_of(run.steps[0].step).output, Unrestored)
        journal.add(EndEvent(answer=run.steps[0].text))
    assert "made-up-key" not in run.journal.read_text()


def test_a_journal_is_a_log():
    agents = [Agent("a", "", lambda step, inputs: {"level": 7}), Agent("b", "", lambda s, i: 1 / 0)]
    execute(steps_of("a", ("b", 1)), agents, query="How full?", journals="journals")
    (run,) = read_logs([Path("journals")], strict=True).runs
    assert (run.query, states(run), run.already_cut) == ("How full?", ["done", "failed"], False)
    assert json.loads(run.steps[0].output) == {"level": 7}
    assert run.scenario


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ('"version": 3', '"version": 4', "version 4"),
        ('"state": "running"', '"state": ', "line 2: not JSON"),
        ('"state": "running"', '"state": "?"', "line 2: step.state"),
    ],
)
def test_a_damaged_or_newer_journal_is_refused(old, new, cause):
    path = execute(steps_of("a"), [Agent("a", "", lambda s, i: "x")], journals="journals").journal
    path.write_text(path.read_text().replace(old, new))
    with pytest.raises(InputError, match=cause):
        read_journal(path)


def test_a_number_too_long_to_read_is_named_as_a_damaged_line():
    Path("long.jsonl").write_text("9" * 5000 + "\n")
    with pytest.raises(InputError, match="line 1: not JSON"):
        read_journal(Path("long.jsonl"))
