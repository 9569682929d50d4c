import json
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from spin_dspy import InputError, execute
from spin_dspy.execution.mcp import MAX_OUTPUT, mcp_agents
from spin_dspy.execution.mcp_config import read_servers
from support.execution import FAULTY, calls, faulty_config, is_alive, states, wait_until

KEY = "sk-not-a-real-key"


@pytest.fixture(scope="module")
def agents():
    with mcp_agents(faulty_config(env={"PLANT_KEY": KEY})) as connected:
        yield connected


def test_one_connection_serves_the_whole_run(agents):
    run = execute(calls("pid", ("pid", {}, 1), ("add", {"a": 2, "b": 3})), agents)
    assert run.steps[0].output == run.steps[1].output
    assert run.steps[2].output == "5"


def test_a_tool_without_annotations_may_have_side_effects(agents):
    assert agents[0].side_effects
    assert agents[0].call.only_reads("add")
    assert not agents[0].call.only_reads("order")


def test_an_error_in_a_result_fails_the_step_and_no_key_is_journalled(agents):
    run = execute(calls("soft_error", ("pid", {}, 1)), agents, journals="journals")
    assert states(run) == ["failed", "skipped"]
    assert run.steps[0].error == "the key [hidden] was refused"
    assert KEY not in run.journal.read_text()


def test_a_50_mb_result_is_cut_and_says_so(agents):
    run = execute(calls("flood", ("pid", {}, 1)), agents)
    assert states(run) == ["done", "done"]
    assert run.steps[0].output == "x" * MAX_OUTPUT + " [cut: 50,000,000 characters in all]"


@pytest.mark.slow
def test_a_server_that_hangs_and_then_dies_fails_its_steps_only():
    config = faulty_config()
    config["mcpServers"]["other"] = config["mcpServers"]["faulty"]
    with mcp_agents(config) as agents:
        hung = execute(calls("hang"), agents, timeout=0.5)
        steps = calls("die", "pid", "pid")
        steps[2] = steps[2].model_copy(update={"agent": "other"})
        run = execute(steps, agents, concurrency=1, timeout=60)
    assert hung.steps[0].error == "no result within 0.5 s"
    assert states(run) == ["failed", "failed", "done"]
    assert {step.error for step in run.steps[:2]} == {"the connection to the server was lost"}
    assert not is_alive(int(run.steps[2].output))


@pytest.mark.slow
def test_streamable_http_with_headers_and_a_server_that_dies(monkeypatch):
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]

    def listening():
        assert server.poll() is None
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    monkeypatch.setenv("SITE", "north")
    entry = {"url": f"http://127.0.0.1:{port}/mcp", "headers": {"X-Site": "${SITE}"}}
    server = subprocess.Popen([sys.executable, FAULTY, str(port)])
    try:
        wait_until(listening)
        with mcp_agents({"mcpServers": {"faulty": entry}}) as agents:
            run = execute(calls("header", "flood", "die"), agents, concurrency=1, timeout=60)
    finally:
        server.kill()
        server.wait()
    assert states(run) == ["done", "done", "failed"]
    assert run.steps[0].output == "north"
    assert "lost" in run.steps[2].error


@pytest.mark.parametrize(
    ("entry", "cause"),
    [
        ({"command": "./no-such-server"}, "No such file"),
        ({"args": ["-c", "import sys; sys.exit('no database')"]}, "it said: no database"),
    ],
)
def test_a_server_that_cannot_start_is_named_with_the_cause(entry, cause):
    with pytest.raises(InputError, match=f"'faulty'.*{cause}"), mcp_agents(faulty_config(**entry)):
        pass


@pytest.mark.slow
def test_a_server_that_never_answers_is_stopped():
    silent = "import os, time; open('pid', 'w').write(str(os.getpid())); time.sleep(600)"
    config = faulty_config(args=["-c", silent])
    with (
        pytest.raises(InputError, match="no reply within"),
        mcp_agents(config, connect_timeout=0.5),
    ):
        pass
    assert not is_alive(int(Path("pid").read_text()))


def test_a_file_from_another_client_is_read():
    servers = {
        "a": {"command": "x", "args": ["--port", 80], "env": None, "autoApprove": []},
        "b": {"disabled": True},
    }
    text = json.dumps({"mcpServers": servers}, indent=1).replace("\n", "\r\n")
    Path("mcp.json").write_text(text, encoding="utf-8-sig")
    assert {name: s.args for name, s in read_servers("mcp.json").items()} == {"a": ["--port", "80"]}


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("{", "line 1: not JSON"),
        ("[" * 100_000, "nested too deeply"),
        ("[]", "expected"),
        ('{"mcpServers": {}}', "no server"),
        ('{"mcpServers": {"a": {}}}', 'either "command" or "url"'),
        ('{"mcpServers": {"a": {"command": "x", "args": "-v"}}}', "args: Input should be"),
        ('{"mcpServers": {"a": {"command": "${NOT_SET_ANYWHERE}"}}}', "NOT_SET_ANYWHERE is not"),
    ],
    ids=lambda value: value[:20],
)
def test_a_bad_file_is_refused_with_its_cause(text, cause):
    Path("mcp.json").write_text(text)
    with pytest.raises(InputError, match=f"mcp.json.*{cause}"):
        read_servers("mcp.json")


def test_a_key_passed_as_an_argument_is_hidden_when_the_server_quotes_it(monkeypatch):
    monkeypatch.setenv("TANK_KEY", KEY)
    refuse = "import sys; sys.exit(f'refused {sys.argv[1]}')"
    config = faulty_config(args=["-c", refuse, "--key=${TANK_KEY}"])
    with pytest.raises(InputError, match=r"refused --key=\[hidden\]"), mcp_agents(config):
        pass
