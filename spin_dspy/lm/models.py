"""Choosing a model by name."""

import os
from contextlib import AbstractContextManager
from typing import Any

import dspy
from dspy.utils.exceptions import LMError

from spin_dspy.errors import InputError
from spin_dspy.lm.adapter import SpinAdapter
from spin_dspy.lm.embedded.engine import MODEL_NAME, EmbeddedEngine

EMBEDDED = "embedded"
API_BASE_VARIABLE = "SPIN_DSPY_API_BASE"
API_KEY_VARIABLE = "SPIN_DSPY_API_KEY"
DEFAULT_TIMEOUT = 60.0  # DSPy's ten minutes make a stalled server look like a hang

# DSPy would fetch a price list at start-up, and wait for it where there is no network.
os.environ.setdefault("LITELLM_LOCAL_MODEL_COST_MAP", "true")


def choose_model(
    name: str = EMBEDDED,
    api_base: str | None = None,
    cache: bool = False,
    timeout: float = DEFAULT_TIMEOUT,
) -> dspy.LM:
    """Return the embedded model, or any `provider/model` that DSPy knows.

    With `api_base`, the model is one on an OpenAI-compatible server. With `cache`, good replies
    are kept on disk, so that an interrupted job resumes without paying again.
    """
    if name in (EMBEDDED, MODEL_NAME):
        return dspy.LM(MODEL_NAME, engine=EmbeddedEngine(), cache=cache, num_retries=0)
    options: dict[str, Any] = {"cache": cache, "timeout": timeout}
    # The environment's server and key are for self-hosted models, and never go to a provider.
    if "/" not in name or name.startswith("hosted_vllm/"):
        api_base = api_base or os.environ.get(API_BASE_VARIABLE)
    if api_base:
        if not api_base.startswith(("http://", "https://")):
            raise InputError("the API base must start with http:// or https://")
        name = name if "/" in name else f"hosted_vllm/{name}"
        # `openai/` would otherwise post to /responses, which most servers lack.
        options |= {"api_base": api_base, "model_type": "chat"}
        if key := os.environ.get(API_KEY_VARIABLE):
            options["api_key"] = key
        elif name.startswith("openai/") and "OPENAI_API_KEY" not in os.environ:
            options["api_key"] = "none"
    elif "/" not in name:
        raise InputError(
            f"unknown model {name!r}: use {EMBEDDED}, PROVIDER/MODEL, or a name with --api-base"
        )
    try:
        lm = dspy.LM(name, **options)
    except (LMError, ValueError) as error:
        raise InputError(f"cannot use the model {name!r}: {error}") from error
    # A threshold only holds for repeatable scores. Reasoning models take no temperature.
    return lm if "max_completion_tokens" in lm.kwargs else lm.copy(temperature=0.0)


def using(lm: dspy.BaseLM) -> AbstractContextManager[None]:
    """Run DSPy modules on `lm`. They then give whole, typed fields or raise `ModelError`."""
    # History would grow for as long as a program is served.
    return dspy.context(lm=lm, adapter=SpinAdapter(), disable_history=True)
