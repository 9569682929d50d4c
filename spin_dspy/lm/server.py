"""Getting options through to a model's server."""

import base64
import re
from dataclasses import replace
from functools import cache
from typing import Any
from urllib.parse import unquote

import dspy
from dspy._vendor.lm15.transports import StdlibTransport, TransportRequest, TransportResponse
from dspy.clients import model_metadata
from dspy.clients.engines.lm15_engine import LM15Engine, timeouts_for
from dspy.clients.lm import _is_openai_reasoning_model
from dspy.lm15 import Request, Response, RouterConfig

DEFAULT_TIMEOUT = 60.0  # DSPy's ten minutes make a stalled server look like a hang


def default_options(lm: dspy.BaseLM) -> dict[str, Any]:
    """The temperature and the timeout for a call, where the model's owner has set none."""
    options: dict[str, Any] = {}
    # A threshold only holds for repeatable scores. DSPy holds None for a temperature that was
    # never set, and has no entry for one that was taken out.
    if lm.kwargs.get("temperature", "taken out") is None and _takes_a_temperature(lm.model):
        options["temperature"] = 0.0
    # Any engine but DSPy's own ones, which go by name, looks after its connection itself.
    if isinstance(lm.engine, str) and lm.kwargs.get("timeout") is None:
        options["timeout"] = DEFAULT_TIMEOUT
    return options


@cache  # DSPy searches its whole catalogue for a name that it does not know
def _takes_a_temperature(name: str) -> bool:
    provider, _, model = name.partition("/")
    catalogue = model_metadata.model_info(provider, model)
    reasons = provider in ("openai", "azure") and catalogue.get("supports_reasoning")
    if reasons or _is_openai_reasoning_model(name):
        return False
    return catalogue.get("supports_sampling_params") is not False


def split_login(url: str) -> tuple[str, str]:
    """Return a URL less its `user:password`, and that login. A password may hold / and @."""
    if found := re.fullmatch(r"(\w+://)([^/]*|[^/]*:(?!\d+/).*)@(.*)", url):
        return found[1] + found[3], found[2]
    return url, ""


def basic_token(login: str) -> str:
    """A login as HTTP's basic authentication sends it."""
    user, _, password = login.partition(":")
    return base64.b64encode(f"{unquote(user)}:{unquote(password)}".encode()).decode()


class _LoginTransport(StdlibTransport):
    """Sends a login in place of the key, as curl does with one in a URL."""

    def __init__(self, login: str, **timeouts: Any) -> None:
        super().__init__(**timeouts)
        self._header = ("Authorization", f"Basic {basic_token(login)}")

    def stream(self, request: TransportRequest) -> TransportResponse:
        others = [header for header in request.headers if header[0].lower() != "authorization"]
        return super().stream(replace(request, headers=[*others, self._header]))


class ServerEngine:
    """Sends `body` to an OpenAI-compatible server as it is, with every request.

    DSPy's own client drops some options that it does not know, and needs LiteLLM for the rest,
    and for a login in the address.
    """

    def __init__(self, connection: dict[str, Any], body: dict[str, Any]) -> None:
        self.connection, self.body = connection, body
        key = connection.get("api_key")
        address, login = split_login(connection["api_base"])
        config = RouterConfig(
            api_keys={"vllm": key} if key else None,
            base_urls={"vllm": address},
            timeouts=timeouts_for(connection["timeout"]),
        )
        if login:
            transport = _LoginTransport(login, **config.transport_kwargs())
            config = replace(config, transport=transport, timeouts=None)
        self._client = LM15Engine(config, model_type="chat")

    def complete(self, request: Request) -> Response:
        extensions = {**(request.config.extensions or {}), **self.body}
        config = replace(request.config, extensions=extensions)
        return self._client.complete(replace(request, config=config))

    def __deepcopy__(self, memo: dict[int, object]) -> "ServerEngine":
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.connection | no_secrets(self.connection), self.body)


def no_secrets(settings: dict[str, Any]) -> dict[str, Any]:
    """The changes to a model's settings that keep its key, headers and login out of a pickle."""
    changes = dict.fromkeys(settings.keys() & {"api_key", "headers", "extra_headers"})
    for name in ("api_base", "base_url"):
        if settings.get(name):
            changes[name], _ = split_login(settings[name])
    return changes


def settings_of(lm: dspy.BaseLM) -> dict[str, Any]:
    """A model's options, with its `api_base`, `api_key` and `timeout`."""
    if isinstance(lm.engine, ServerEngine):
        return {**lm.kwargs, **lm.engine.connection, **lm.engine.body}
    return lm.kwargs


def token_limit(model: str, tokens: int) -> dict[str, Any]:
    """The options that limit a reply's length."""
    if model.startswith("watsonx/"):
        # DSPy sends the limit under this name, which watsonx takes but LiteLLM would refuse.
        return {"max_tokens": tokens, "allowed_openai_params": ["max_completion_tokens"]}
    return {"max_tokens": tokens}
