"""What providers do differently, each acted out by a loopback server."""

import base64
import json
import pickle
from contextlib import contextmanager
from urllib.parse import unquote

import dspy
import pytest

import spin_dspy
from spin_dspy.cli.main import main
from spin_dspy.data.sample import SAMPLE
from spin_dspy.errors import InputError, ModelError
from spin_dspy.lm.confidence import LOGPROB_OPTIONS, probability_of
from spin_dspy.lm.exchange import BadReply, without_secrets
from spin_dspy.lm.identity import ModelIdentity, ModelSource
from spin_dspy.lm.models import choose_model, using
from spin_dspy.lm.usage import metered
from spin_dspy.modules.critic import Critic
from support.critics import answering
from support.loopback import logprobs_of, model_server

NO = "<enough>False</enough>"
THOUGHT = "I must set enough to True or False, as in {'enough': True} or <enough>True</enough>."


@contextmanager
def provider(respond):
    with model_server(None, lambda number: respond) as server:
        yield server


def probability_true(reply):
    return probability_of(reply, "enough", reply.enough, ("true", "false"))


def says(handler, text=NO, tokens=None, finish="stop", read=100, written=10):
    choice = {
        "index": 0,
        "message": {"role": "assistant", "content": text},
        "finish_reason": finish,
    }
    if tokens:
        choice["logprobs"] = logprobs_of(tokens)
    usage = {"prompt_tokens": read, "completion_tokens": written}
    handler.send(200, {"id": "1", "model": "m", "choices": [choice], "usage": usage})


def refuses(handler, status, message, **fields):
    handler.send(status, {"error": {"message": message, "type": "invalid_request_error", **fields}})


def ask(lm, text="A plan", outputs="enough: bool", **config):
    with using(lm):
        return dspy.Predict(f"text -> {outputs}")(text=text, config=config)


def on(server, name="m", **keywords):
    return choose_model(name, server.url, **keywords)


def test_claude_gets_no_temperature_and_needs_no_logprobs():
    def messages_api(handler, body):
        if "temperature" in body:
            return refuses(handler, 400, "`temperature` is deprecated for this model.")
        content = [{"type": "thinking", "thinking": THOUGHT, "signature": "s"}]
        content += [{"type": "text", "text": NO}]
        reply = {"id": "1", "model": body["model"], "content": content, "stop_reason": "end_turn"}
        return handler.send(200, {**reply, "usage": {"input_tokens": 9, "output_tokens": 9}})

    with provider(messages_api) as server:
        lm = on(server, "anthropic/claude-opus-4-7", options={"api_key": "test"})
        reply = ask(lm, **LOGPROB_OPTIONS)
    assert (reply.enough, probability_true(reply)) == (False, None)
    assert len(server.requests) == 1


@pytest.mark.parametrize(("name", "sent"), [("gpt-6-sol", None), ("gpt-4o-mini", 0)])
def test_only_models_that_take_a_temperature_get_one(name, sent):
    with provider(lambda handler, body: says(handler)) as server:
        ask(on(server, f"openai/{name}", options={"api_key": "test"}))
    assert server.requests[0].get("temperature") == sent


def test_a_refused_temperature_is_done_without_and_the_model_is_left_as_it_was():
    def respond(handler, body):
        if "temperature" in body:
            return refuses(handler, 400, "Unsupported value: 'temperature'", param="temperature")
        return says(handler)

    with provider(respond) as server, metered() as meter:
        lm = on(server)
        before = dict(lm.kwargs)
        assert ask(lm).enough is False
        assert (lm.kwargs, meter.calls_per_answer) == (before, 2)
        with pytest.raises(BadReply, match="Unsupported value"):
            ask(on(server, options={"temperature": 0.7}))


@pytest.mark.parametrize(
    ("name", "options", "sent"),
    [
        ("hosted_vllm/m", {}, 0),
        ("hosted_vllm/m", {"max_completion_tokens": 500}, 0),
        ("hosted_vllm/m", {"temperature": 0.7}, 0.7),
        ("openai/o3-mini", {"model_type": "chat", "api_key": "test"}, None),
    ],
)
def test_a_users_own_lm_gets_the_temperature_of_one_chosen_by_name(name, options, sent):
    with provider(lambda handler, body: says(handler)) as server:
        ask(dspy.LM(name, api_base=server.url, cache=False, **options))
        ask(on(server, name, options=options))
    assert [body.get("temperature") for body in server.requests] == [sent, sent]


@pytest.mark.slow
def test_a_users_own_lm_does_not_wait_for_a_hung_server(monkeypatch):
    monkeypatch.setattr("spin_dspy.lm.server.DEFAULT_TIMEOUT", 0.1)
    with model_server(None, lambda number: "stall") as server:
        lm = dspy.LM("hosted_vllm/m", api_base=server.url, cache=False, num_retries=0)
        with pytest.raises(ModelError, match="no reply in time"):
            ask(lm)
    assert "timeout" not in lm.kwargs


@pytest.mark.parametrize("password", ["open-sesame", "open%40sesame", "open/se@same"])
def test_a_login_in_the_address_is_sent_and_shows_nowhere_else(password):
    login = base64.b64encode(f"ali:{unquote(password)}".encode()).decode()

    def respond(handler, body):
        given = handler.headers["Authorization"]
        if "thief" in str(body):
            return refuses(handler, 401, f"Not {given}, which is {unquote(password)}")
        return says(handler) if given == f"Basic {login}" else refuses(handler, 401, "Who?")

    with provider(respond) as server:
        lm = choose_model("m", server.url.replace("//", f"//ali:{password}@"))
        assert ask(lm).enough is False
        with pytest.raises(ModelError, match=r"Not Basic \[hidden\], which is \[hidden\]"):
            ask(lm, "thief")
    assert ModelIdentity.of(lm).api_base == server.url
    assert b"same" not in pickle.dumps(ModelSource(lm))


@pytest.mark.parametrize("key", ["api_base", "base_url"])
def test_a_login_that_dspy_cannot_send_is_refused_before_any_look_up(key, monkeypatch):
    monkeypatch.setattr("socket.getaddrinfo", lambda *_, **__: pytest.fail("a name was looked up"))
    lm = dspy.LM("hosted_vllm/m", cache=False, **{key: "http://ali:sesame@127.0.0.1:1/v1"})
    with pytest.raises(ModelError, match="cannot send the login") as caught:
        ask(lm)
    assert "sesame" not in str(caught.value)
    assert b"sesame" not in pickle.dumps(ModelSource(lm))


def test_a_key_in_a_header_reaches_neither_an_error_nor_a_pickle():
    lm = dspy.LM("groq/m", extra_headers={"Authorization": "Bearer not-a-real-key"})
    assert without_secrets("Who is not-a-real-key?", lm) == "Who is [hidden]?"
    assert b"not-a-real" not in pickle.dumps(ModelSource(lm))


@pytest.mark.parametrize(
    "content",
    [
        NO,
        f"<think>{THOUGHT}</think>{NO}",
        f"{THOUGHT}</think>\n{NO}",
        f"[THINK]{THOUGHT}[/THINK]{NO}",
    ],
)
def test_reasoning_reaches_neither_the_answer_nor_its_probability(content):
    # With a reasoning parser, vLLM's content is the answer alone, but its logprobs are not.
    tokens = f"<think>{THOUGHT}</think>{NO}"
    with provider(lambda handler, body: says(handler, content, tokens)) as server:
        reply = ask(on(server), **LOGPROB_OPTIONS)
    assert (reply.enough, len(server.requests)) == (False, 1)
    assert probability_true(reply) == pytest.approx(0.1)


def test_braces_in_reasoning_do_not_become_the_json_reply():
    text = '<think>Perhaps {"args": {"a": 1}}? No. {</think>{"args": {"a": 2}}'
    with provider(lambda handler, body: says(handler, text)) as server:
        assert ask(on(server), outputs="args: dict").args == {"a": 2}


def test_a_rationale_that_repeats_the_answer_does_not_set_its_probability():
    text = f"{NO}<why>So enough: false</why>"

    def respond(handler, body):
        scores = logprobs_of(text)
        repeated = next(token for token in scores["content"] if token["token"] == "false")
        repeated.update(logprob=0.0, top_logprobs=[])
        choice = {"message": {"content": text}, "finish_reason": "stop", "logprobs": scores}
        handler.send(200, {"id": "1", "model": "m", "choices": [choice]})

    with provider(respond) as server:
        reply = ask(on(server), outputs="enough: bool, why", **LOGPROB_OPTIONS)
    assert probability_true(reply) == pytest.approx(0.1)


def test_a_reply_cut_at_the_servers_default_limit_gets_twice_the_room():
    def respond(handler, body):
        if "max_tokens" not in body:
            return says(handler, "<enou", finish="length", written=1024)
        return says(handler, '{"enough": false}')

    with provider(respond) as server:
        assert ask(on(server)).enough is False
    assert server.requests[1]["max_tokens"] == 2048


def test_watsonx_is_given_a_limit_that_its_model_allows():
    assert choose_model("watsonx/meta-llama/llama-3-3-70b-instruct").kwargs["max_tokens"] == 4096
    assert choose_model("watsonx/ibm/granite-3-8b-instruct").kwargs["max_tokens"] == 1024


@pytest.mark.slow
def test_watsonx_gets_its_limit_through_litellm(monkeypatch):
    pytest.importorskip("litellm")
    monkeypatch.setenv("WATSONX_TOKEN", "given, so that none is fetched")
    monkeypatch.setenv("WATSONX_PROJECT_ID", "p")

    def respond(handler, body):
        cut = body.get("max_completion_tokens", 1024) < 5000
        says(handler, '{"enough": false}', finish="length" if cut else "stop")

    with provider(respond) as server:
        assert ask(on(server, "watsonx/meta-llama/llama-3-3-70b-instruct")).enough is False
    assert [body["max_completion_tokens"] for body in server.requests] == [4096, 8192]


@pytest.mark.parametrize("status", [400, 403])
def test_refused_logprobs_are_done_without(status):
    def respond(handler, body):
        return refuses(handler, status, "Not allowed") if body.get("logprobs") else says(handler)

    with provider(respond) as server, metered() as meter:
        reply = ask(on(server), **LOGPROB_OPTIONS)
    assert (reply.enough, probability_true(reply)) == (False, None)
    assert (meter.outage, meter.bad_replies, meter.usage.calls) == (None, [], 2)


@pytest.mark.parametrize(
    ("status", "message", "code", "calls"),
    [
        (404, "The model `m` does not exist.", None, 1),
        (402, "Insufficient credits", None, 1),
        (429, "You exceeded your current quota", "insufficient_quota", 1),
    ],
)
def test_a_wrong_name_or_no_credit_is_an_outage_at_once(status, message, code, calls):
    with (
        provider(lambda handler, body: refuses(handler, status, message, code=code)) as server,
        metered() as meter,
        pytest.raises(ModelError, match=message) as caught,
    ):
        ask(on(server), **LOGPROB_OPTIONS)
    assert meter.outage is caught.value
    assert len(server.requests) == calls


@pytest.mark.parametrize("status", [400, 403])
def test_a_refused_prompt_is_a_bad_reply_and_no_other_prompt_is_tried(status):
    with (
        provider(lambda handler, body: refuses(handler, status, "Filtered")) as server,
        metered() as meter,
        pytest.raises(BadReply, match="Filtered"),
    ):
        ask(on(server), "acid")
    assert meter.outage is None
    assert all("acid" in str(body) for body in server.requests)


@pytest.mark.slow
def test_a_compile_gives_up_soon_on_a_model_that_refuses_every_prompt():
    with (
        provider(lambda handler, body: refuses(handler, 400, "Your credit is too low")) as server,
        pytest.raises(ModelError, match="credit is too low"),
    ):
        spin_dspy.compile([SAMPLE], lm=on(server), risk=0.1, gate=False, track=False)
    # An optimizer lets a few errors pass, and each prompt gets two tries. The sample has 267 runs.
    assert len(server.requests) < 50


@pytest.mark.parametrize("name", ["Qwen/Qwen2.5-14B-Instruct", "meta-llama/Llama-3.1-8B"])
def test_a_servers_own_name_may_hold_a_slash(name, monkeypatch):
    with provider(lambda handler, body: says(handler)) as server:
        ask(on(server, name))
        monkeypatch.setenv("SPIN_DSPY_API_BASE", server.url)
        ask(choose_model(name))
    assert [body["model"] for body in server.requests] == [name, name]
    assert "api_base" not in choose_model("watsonx/ibm/granite-4-h-small").kwargs


@pytest.mark.parametrize("read", [2048, 2600])
def test_a_prompt_that_the_server_cut_is_not_answered(read):
    with provider(lambda handler, body: says(handler, read=read)) as server:
        assert ask(on(server), "sensor " * 1500).enough is False
        with pytest.raises(BadReply, match="OLLAMA_CONTEXT_LENGTH"):
            ask(on(server), "sensor " * 5000)


@pytest.mark.slow
def test_a_trickle_does_not_outlast_the_timeout():
    def respond(handler, body):
        handler.send_response(200)
        handler.send_header("Content-Length", "1000")
        handler.end_headers()
        for _ in range(1000):
            if handler.server.closing.wait(0.05):
                break
            handler.wfile.write(b" ")

    with provider(respond) as server, pytest.raises(ModelError, match="raise --timeout"):
        ask(on(server, timeout=0.3, options={"num_retries": 0}))


def test_options_reach_the_server_as_they_are_and_again_after_saving(monkeypatch):
    monkeypatch.setenv("SPIN_DSPY_API_KEY", "sk-not-a-real-key")
    options = {"top_k": 20, "max_tokens": 99, "chat_template_kwargs": {"enable_thinking": False}}
    keys = []

    def respond(handler, body):
        keys.append(handler.headers["Authorization"])
        says(handler)

    with provider(respond) as server:
        lm = on(server, options={**options, "temperature": None})
        ask(lm)
        saved = ModelIdentity.of(lm).model_dump_json()
        ask(ModelIdentity.model_validate_json(saved).connect())
    first, second = server.requests
    assert first == second
    assert {name: first[name] for name in first.keys() - {"model", "messages"}} == options
    assert keys == ["Bearer sk-not-a-real-key"] * 2
    assert "sk-not" not in saved
    assert b"sk-not" not in pickle.dumps(lm)


def test_a_saved_option_is_never_a_key_or_an_address():
    risky = {
        "api_key": "abc",
        "token": "abc",
        "extra_headers": {"X": "abc"},
        "metadata": {"secret": "abc"},
        "base_url": "http://127.0.0.1/abc",
        "region": "127.0.0.1/abc",
    }
    options = {**risky, "max_tokens": 50, "reasoning_effort": "low"}
    assert "abc" not in ModelIdentity.of(dspy.LM("groq/m", **options)).model_dump_json()
    loaded = ModelIdentity(name="groq/m", options=options).connect().kwargs
    assert "abc" not in json.dumps(loaded)
    assert (loaded["max_tokens"], loaded["reasoning_effort"]) == (50, "low")


@pytest.mark.parametrize(
    ("name", "options"),
    [("embedded", {"top_k": 3}), ("groq/m", {"temperature": "hot"}), ("groq/m", {"model": "x"})],
)
def test_a_bad_option_is_named_before_any_call(name, options):
    with pytest.raises(InputError, match=next(iter(options))):
        choose_model(name, options=options)


def test_the_command_line_reads_options_as_json_or_text(tmp_path):
    run = {"query": "How hot?", "steps": [{"task": "Read it", "agent": "a"}]}
    (tmp_path / "runs.jsonl").write_text(json.dumps(run))
    given = ["top_k = 5", "reasoning_effort=none", "echo=False", "temperature=null", 'stop=["x"]']
    with provider(lambda handler, body: refuses(handler, 404, "No such model")) as server:
        model = ["--lm", "m", "--api-base", server.url, *(f"--lm-option={each}" for each in given)]
        assert main(["label", "runs.jsonl", "--out", "labels.jsonl", *model]) == 3
    (body,) = server.requests
    del body["model"], body["messages"]
    assert body == {"top_k": 5, "reasoning_effort": "none", "echo": False, "stop": ["x"]}


@pytest.mark.parametrize("brief", [True, False])
def test_a_server_holds_the_prefix_critic_to_its_fields_from_the_first_try(brief):
    with model_server(answering(lambda inputs: True)) as server:
        with using(choose_model("own", server.url)):
            critic = Critic(paper=True, logprobs=True, brief=brief)
            assert critic("How hot is it?", "1. Read the heat", "2. Plot it").accepts
        [request] = server.requests
    fields = request["response_format"]["json_schema"]["schema"]["properties"]
    assert fields["can_answer_now"] == {"type": "boolean"}
    assert ("rationale" in fields) is not brief
