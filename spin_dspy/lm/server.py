"""Getting options through to a model's server."""

from dataclasses import replace
from typing import Any

import dspy
from dspy.clients.engines.lm15_engine import LM15Engine, timeouts_for
from dspy.lm15 import Request, Response, RouterConfig


class ServerEngine:
    """Sends `body` to an OpenAI-compatible server as it is, with every request.

    DSPy's own client drops some options that it does not know, and needs LiteLLM for the rest.
    """

    def __init__(self, connection: dict[str, Any], body: dict[str, Any]) -> None:
        self.connection, self.body = connection, body
        key = connection.get("api_key")
        config = RouterConfig(
            api_keys={"vllm": key} if key else None,
            base_urls={"vllm": connection["api_base"]},
            timeouts=timeouts_for(connection["timeout"]),
        )
        self._client = LM15Engine(config, model_type="chat")

    def complete(self, request: Request) -> Response:
        extensions = {**(request.config.extensions or {}), **self.body}
        config = replace(request.config, extensions=extensions)
        return self._client.complete(replace(request, config=config))

    def __deepcopy__(self, memo: dict[int, object]) -> "ServerEngine":
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickle must hold no key."""
        return type(self), ({**self.connection, "api_key": None}, self.body)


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
