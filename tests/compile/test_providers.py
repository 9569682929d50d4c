"""The provider path, against a loopback server."""

import subprocess
import sys
from pathlib import Path

import pytest

import spin_dspy
from spin_dspy.data.splits import split
from support.critics import answering, draft_of, knows_the_sample, sample_runs
from support.loopback import model_server

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("mlflow_store")]

KNOWING = answering(knows_the_sample)
QUICK = ("--no-gate", "--optimizer", "labeled", "--simulator", "nearest", "--max-calls", "150")


def padded_run():
    return next(
        run for run in split(sample_runs()).test if 1 < (run.covered_at or 0) < len(run.steps)
    )


@pytest.mark.parametrize("logprobs", ["given", "absent", "rejected"])
def test_compile_save_load_and_cut_in_a_new_process(compile_on, logprobs):
    run = padded_run()
    script = "import spin_dspy, sys; q, d = sys.argv[1:]; print(len(spin_dspy.load('spin.json')(query=q, draft=d).steps))"  # noqa: E501
    with model_server(KNOWING, logprobs=logprobs) as server:
        status, summary, _ = compile_on(server, *QUICK)
        assert status == 0
        assert summary["usage"]["calls"] == len(server.requests) <= 150
        command = [sys.executable, "-c", script, run.query, draft_of(run)]
        cut = subprocess.run(command, capture_output=True, text=True, check=True)
    assert int(cut.stdout) == run.covered_at
    assert spin_dspy.load("spin.json").critic.logprobs == (logprobs == "given")


@pytest.mark.parametrize("optimizer", ["labeled", "bootstrap", "gepa"])
@pytest.mark.parametrize(
    ("fault", "cause"),
    [(401, "the call failed"), (429, "the call failed"), ("cut off", "cut off at the token")],
)
def test_a_lasting_fault_is_an_error_and_leaves_no_program(compile_on, optimizer, fault, cause):
    with model_server(KNOWING, lambda number: fault if number > 3 else None) as server:
        status, _, notes = compile_on(server, "--no-gate", "--optimizer", optimizer)
    assert status == 3
    assert cause in notes.splitlines()[-1]
    assert not Path("spin.json").exists()


@pytest.mark.parametrize(("fault", "cause"), [("stall", "in time"), ("declines", "did not hold")])
def test_a_stall_or_a_refusal_in_words_keeps_the_old_program(compile_on, monkeypatch, fault, cause):
    monkeypatch.setattr("dspy.clients.execution._delay", lambda error, attempt: 0)
    Path("spin.json").write_text("the old program")
    with model_server(KNOWING, lambda number: fault) as server:
        status, _, notes = compile_on(server, *QUICK, "--timeout", "0.2")
    assert status == 3
    assert cause in notes
    assert Path("spin.json").read_text() == "the old program"


def test_passing_faults_are_retried(compile_on):
    faults = {5: 429, 10: "cut off", 15: "stall", 20: 500, 25: "declines"}
    with model_server(KNOWING, faults.get) as server:
        status, summary, _ = compile_on(server, *QUICK, "--timeout", "2")
    assert status == 0
    assert summary["variants"]["labeled"]["validation_auc"] == 1


def test_a_model_that_always_needs_a_second_try_still_fits_the_budget(compile_on):
    with model_server(KNOWING, lambda number: "declines" if number % 2 else None) as server:
        status, summary, _ = compile_on(server, *QUICK[:-1], "400")
    assert status == 0
    assert summary["test_runs"]
    assert "can_answer_now" in str(server.requests[1]["response_format"])
    assert len(server.requests) <= 400


def test_an_interrupted_compile_resumes_without_paying_again(compile_on):
    with model_server(KNOWING, lambda number: 401 if number == 60 else None) as server:
        assert compile_on(server, *QUICK)[0] == 3
        status, summary, _ = compile_on(server, *QUICK)
    assert status == 0
    answered = [str(body) for number, body in enumerate(server.requests, 1) if number != 60]
    assert len(answered) == len(set(answered))
    assert summary["usage"]["cached_calls"] >= 59


def test_two_servers_with_one_model_name_share_no_replies(compile_on):
    with model_server(KNOWING) as first, model_server(KNOWING) as second:
        compile_on(first, *QUICK)
        compile_on(second, *QUICK)
    assert len(second.requests) == len(first.requests)


def test_no_key_or_machine_path_is_written(compile_on, monkeypatch, tmp_path):
    key = "sk-not-a-real-key-123"
    monkeypatch.setenv("SPIN_DSPY_API_KEY", key)
    with model_server(KNOWING, lambda number: 401 if number == 9 else None) as server:
        failed = compile_on(server, *QUICK)
        assert compile_on(server, *QUICK)[0] == 0
    assert "Bearer [hidden]" in failed[2]
    files = [path for path in tmp_path.rglob("*") if path.is_file()]
    assert not [path for path in files if key.encode() in path.read_bytes()]
    assert str(tmp_path) not in Path("spin.json").read_text()


def test_a_critic_that_fails_at_run_time_means_go_on(compile_on):
    run = padded_run()
    with model_server(KNOWING) as server:
        compile_on(server, *QUICK)
        server.fault = lambda number: 500
        result = spin_dspy.load("spin.json")(query=run.query, draft=draft_of(run))
    assert not result.skipped
    assert [verdict.by for verdict in result.verdicts] == ["failure"]
    assert "goes on" in result.verdicts[0].rationale
