"""A served model whose replies are recorded by the hash of their request, to be replayed."""

import json
import re
from hashlib import sha256
from pathlib import Path
from typing import Any

import dspy
from assetopsbench_support.recording import without_quotations
from dspy.clients.call_result import response_text
from dspy.lm15 import Message, Request, Response, TokenLogprob, TopLogprob, Usage

from spin_dspy.errors import ModelError
from spin_dspy.lm.server import ServerEngine

TIMEOUT = 3600  # seconds: on 2 cores, ten demos take minutes to read
MAX_TOKENS = 400
ANSWERS = ("keep", "skip", "true", "false")
# A rationale decides nothing, and may quote the logs, whose text is not ours to publish.
RATIONALE = re.compile(r'(?<=<rationale>)[^<]*|(?<="rationale": ")(?:[^"\\]|\\.)*')


class RecordingEngine(ServerEngine):
    """Replays what `path` holds. Anything else is asked of the server, if any, and appended."""

    def __init__(self, path: Path, api_base: str | None) -> None:
        super().__init__({"api_base": api_base or "http://replay", "timeout": TIMEOUT}, {})
        self.path, self.may_ask = path, bool(api_base)
        lines = path.read_text("utf-8").splitlines() if path.exists() else []
        self.replies = {row["request"]: row for row in map(json.loads, lines)}

    def complete(self, request: Request) -> Response:
        key = digest(request)
        if key not in self.replies:
            if not self.may_ask:
                raise ModelError(f"{self.path.name} has no reply to a prompt: pass --api-base")
            self.replies[key] = {"request": key, **recording(request, super().complete(request))}
            with self.path.open("a", encoding="utf-8") as file:
                print(json.dumps(self.replies[key], separators=(",", ":")), file=file)
        return replayed(request, self.replies[key])


def recorded_model(name: str, path: Path, api_base: str | None) -> dspy.LM:
    engine = RecordingEngine(path, api_base)
    options = {"temperature": 0.0, "max_tokens": MAX_TOKENS, "cache": False, "num_retries": 0}
    return dspy.LM(f"hosted_vllm/{name}", engine=engine, **options)


def digest(request: Request) -> str:
    config = request.config
    turns = [str(request.system), *(message.text for message in request.messages)]
    asked = [turns, config.response_format, config.logprobs, config.temperature, config.max_tokens]
    return sha256(json.dumps(asked).encode()).hexdigest()[:16]


def recording(request: Request, response: Response) -> dict[str, Any]:
    """The reply in parts: plain text, and each answer's token with those of its rivals.

    Where the text quotes its prompt, as proposed instructions do, the place stands for the words.
    """
    # DSPy parses some JSON replies, and only their tokens still say how they were written.
    written = "".join(token.token for token in response.logprobs or ())
    whole = written or response_text(response) or ""
    hidden = {place for found in RATIONALE.finditer(whole) for place in range(*found.span())}

    def shown(start: int, end: int) -> str:
        return "".join(whole[place] for place in range(start, end) if place not in hidden)

    prompt = prompt_of(request)
    parts: list[Any] = []
    start = done = 0
    for token in response.logprobs or ():
        if is_answer(token.token) and start not in hidden and whole.startswith(token.token, start):
            rivals = {each.token: round(each.logprob, 5) for each in (token, *token.top)}
            parts += [shown(done, start), rivals]
            done = start + len(token.token)
        start += len(token.token)
    return {
        "parts": [*parts, *without_quotations(shown(done, len(whole)), prompt)],
        "finish": response.finish_reason,
        "tokens": [response.usage.input_tokens, response.usage.output_tokens],
    }


def prompt_of(request: Request) -> str:
    return "\n".join([str(request.system), *(message.text or "" for message in request.messages)])


def is_answer(token: str) -> bool:
    letters = token.strip(" \n\"':>").lower()
    return bool(letters) and any(word.startswith(letters) for word in ANSWERS)


def replayed(request: Request, row: dict[str, Any]) -> Response:
    tokens = []
    for part in row["parts"]:
        if isinstance(part, list):
            part = prompt_of(request)[slice(*part)]
        rivals = part if isinstance(part, dict) else {part: 0.0}
        top = [TopLogprob(text, logprob) for text, logprob in rivals.items()]
        tokens.append(TokenLogprob(top[0].token, top[0].logprob, top=tuple(top)))
    message = Message.assistant("".join(token.token for token in tokens))
    logprobs = None if request.config.logprobs is None else tuple(tokens)
    return Response(None, request.model, message, row["finish"], Usage(*row["tokens"]), logprobs)
