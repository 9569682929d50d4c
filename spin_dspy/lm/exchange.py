"""One checked, counted and resumable call to a model."""

import os
import re
from dataclasses import asdict
from typing import Any

import dspy
from dspy.clients.call_result import CallResult
from dspy.lm15 import Request, Response
from dspy.utils.exceptions import LMTimeoutError

from spin_dspy.errors import ModelError, without_login
from spin_dspy.lm.usage import Usage, active_meters

_SECRET_NAME = re.compile("KEY|TOKEN|SECRET|PASSWORD", re.IGNORECASE)


class BadReply(ModelError):
    """The model is there, but this reply was cut off, withheld or not in the fields asked for."""


def without_secrets(text: str, lm: Any) -> str:
    """Providers quote a rejected key in their errors, which may end up in logs and traces."""
    for name, value in (*os.environ.items(), *lm.kwargs.items()):
        if _SECRET_NAME.search(name) and isinstance(value, str) and len(value) >= 8:
            text = text.replace(value, "[hidden]")
    return without_login(text)


def as_outage(error: Exception, lm: Any) -> ModelError:
    for cause in (error, error.__cause__):  # DSPy wraps the embedded engine's errors
        if isinstance(cause, ModelError):
            return cause
    if isinstance(error, ImportError):
        return ModelError(
            f"{lm.model}: this provider needs the `litellm` extra of spin-dspy. "
            f"For an OpenAI-compatible server, name the model hosted_vllm/{lm.model}"
        )
    # DSPy reports its own read timeout as a transport error.
    if isinstance(error, LMTimeoutError) or "read timeout" in str(error):
        return ModelError(f"{lm.model}: no reply in time; if it is only slow, raise --timeout")
    detail = str(error).removeprefix(f"[{lm.model}] ").strip().split("\n")[0][:500]
    return ModelError(f"{lm.model}: the call failed: {without_secrets(detail, lm)}")


class Exchange:
    """Stands in for the model during one adapter call.

    It caches in place of DSPy, whose cache ignores the endpoint and keeps bad replies for ever.
    A reply is stored by `keep`, once it has parsed.
    """

    def __init__(self, lm: dspy.BaseLM) -> None:
        self._lm = lm
        self._fresh: list[tuple[dict[str, Any], dict[str, Any]]] = []

    def __getattr__(self, name: str) -> Any:
        return getattr(self._lm, name)

    def __call__(self, request: Request, **options: Any) -> Response:
        meters = active_meters()
        for meter in meters:
            meter.admit()
        prompt = [{"role": "system", "content": str(request.system or "")}]
        prompt += [{"role": m.role, "content": m.text or ""} for m in request.messages]
        key = {
            "spin_reply": 2,
            "model": request.model,
            "endpoint": self._lm.kwargs.get("api_base"),
            "prompt": prompt,
            "config": repr(asdict(request.config)),
            "rollout": repr(options.get("rollout_id", self._lm.kwargs.get("rollout_id"))),
        }
        cached = dspy.cache.get(key) if self._lm.cache else None
        if cached:
            (response,) = CallResult.load(cached).responses
        else:
            response = self._lm(request, **{**options, "cache": False})
        sent, received = response.usage.input_tokens or 0, response.usage.output_tokens or 0
        for meter in meters:
            meter.add(Usage(0, sent, received, bool(cached)))
            meter.last_exchange = (prompt, response.text or "")
        if response.finish_reason == "length":
            raise BadReply(f"{request.model}: the reply was cut off at the token limit")
        if response.finish_reason == "content_filter" or not response.text:
            raise BadReply(f"{request.model}: the model refused to answer, or said nothing")
        if self._lm.cache and not cached:
            self._fresh.append((key, CallResult((response,)).dump()))
        return response

    def keep(self) -> None:
        for key, record in self._fresh:
            dspy.cache.put(key, record)
