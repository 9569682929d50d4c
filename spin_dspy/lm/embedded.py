"""SmolLM2-360M-Instruct as a DSPy engine: no key, no server."""

import threading
import zlib
from functools import cache
from typing import TYPE_CHECKING, Any

from dspy.lm15 import Message, Request, Response, Usage

if TYPE_CHECKING:
    from spin_dspy.lm.decoder import Decoder

EMBEDDED = "embedded"
MODEL_NAME = "embedded/SmolLM2-360M-Instruct"
MAX_TOKENS = 1024

# One call already uses every core, so calls take turns.
_turn = threading.Lock()


@cache
def _decoder() -> "Decoder":
    from spin_dspy.lm.decoder import Decoder

    return Decoder()


class EmbeddedEngine:
    """Holds no state: all engines share one copy of the weights, loaded on first use."""

    def complete(self, request: Request) -> Response:
        config = request.config
        messages = [("system", str(request.system))] if request.system else []
        messages += [(message.role, message.text or "") for message in request.messages]
        schema: Any = (config.response_format or {}).get("schema")
        with _turn:
            generation = _decoder().generate(
                messages,
                schema,
                min(config.max_tokens or MAX_TOKENS, MAX_TOKENS),
                config.temperature or 0.0,
                seed=zlib.crc32(repr((messages, config.seed)).encode()),
            )
        return Response(
            id=None,
            model=request.model,
            message=Message.assistant(generation.text),
            finish_reason="stop" if generation.finished else "length",
            usage=Usage(
                input_tokens=generation.prompt_tokens,
                output_tokens=len(generation.logprobs),
                cache_read_tokens=generation.reused_tokens,
            ),
            logprobs=None if config.logprobs is None else generation.logprobs,
        )
