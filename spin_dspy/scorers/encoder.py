"""The gate's encoder, which reads a query and a whole plan, and scores every step.

It reads windows of tokens: `[CLS] context [SEP] query [SEP] task: expected output [SEP] task ...`.
A plan that does not fit in one goes on in the next, behind the same query, so no text is left out.
"""

import json
import re
import unicodedata
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import lru_cache
from hashlib import sha256
from itertools import pairwise
from pathlib import Path
from typing import Literal

import numpy as np
import onnxruntime
from pydantic import BaseModel, Field, ValidationError
from scipy.special import expit
from tokenizers import Tokenizer

from spin_dspy.errors import InputError, first_fault
from spin_dspy.lm.hub import OnnxSession
from spin_dspy.plan.graph import prerequisites, wording
from spin_dspy.plan.steps import NO_TOOL, Step

SHIPPED = Path(__file__).with_name("weights")
NETWORK_FILE, TOKENIZER_FILE, SETTINGS_FILE = "gate.onnx", "tokenizer.json", "gate.json"
FILES = (NETWORK_FILE, TOKENIZER_FILE, SETTINGS_FILE)

# Added to the log-odds of a step that comes before a likelier one, which may use its result
# without saying so. That is most likely where a plan declares no dependencies at all.
MIDDLE_CAUTION, UNDECLARED_CAUTION = 0.5, 3.0
ACTS_THRESHOLD = 0.1  # from this probability, a step is taken to act
UNACCOUNTED_THRESHOLD = 0.5
UNACCOUNTED = "the query does not account for the plan; if it follows earlier turns, give context"
OTHER_LANGUAGE = (
    "some of the text is not in English, the one language that the gate was measured on"
)

WINDOW_TOKENS = 512
QUERY_TOKENS = 256  # with the context
TOOLS_REMEMBERED = 1000
MAX_STEPS = 50
MAX_STEPS_FOR_ACTS = 500  # which are read 50 at a time
MAX_CHARACTERS = 100_000  # refused before any is tokenized

# Beside its token, each position has three marks: where else the token occurs, its step's place
# in the graph, and its step's number. These are their first rows in one table of embeddings.
_IN_QUERY, _IN_STEP, _ROLE, _NUMBER, MARKS = 1, 5, 13, 29, 41
_IN_CONTEXT = MARKS - 1  # earlier turns have no step number, so they share the rarest one's row
_CALL = re.compile(r"\w\(")
_CALL_PUNCTUATION = re.compile(r"""[_"\[\]{}]|(?<=[a-z])(?=[A-Z])|(?<!\w)'|'(?!\w)""")


class GateSettings(BaseModel):
    """What is stored beside the weights."""

    version: Literal[1, 2] = 2
    threshold: float = Field(ge=0, le=1)
    trained_on: list[str] = []  # `query_digest` of each logged query that the weights have seen


@dataclass(frozen=True)
class Reading:
    """For each step: the probability that it is needed, that it is a goal, and a vector."""

    needed: list[float]
    goal: list[float]
    vectors: np.ndarray


class Encoder:
    """One set of weights. It starts no threads, so threads and forked processes can share it."""

    def __init__(self, folder: Path) -> None:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = options.inter_op_num_threads = 1
        try:
            file = folder / SETTINGS_FILE  # each in turn, for the error
            self.settings = GateSettings.model_validate_json(file.read_bytes())
            file = folder / TOKENIZER_FILE
            self.tokenizer = Tokenizer.from_file(str(file))
            file = folder / NETWORK_FILE
            weights = file.read_bytes()
            self._session = OnnxSession(weights, options, ["CPUExecutionProvider"])
        except Exception as error:  # both libraries raise plain Exception
            cause = first_fault(error, "file") if isinstance(error, ValidationError) else error
            raise InputError(f"{file}: not a gate that this version can read: {cause}") from error
        self.threshold = self.settings.threshold
        self.fingerprint = sha256(weights).hexdigest()[:16]
        self._tool_acts = lru_cache(TOOLS_REMEMBERED)(self._read_tool)

    def was_trained_on(self, query: str) -> bool:
        """Scores of such a query are too good to calibrate a threshold or to report."""
        return query_digest(query) in self.settings.trained_on

    def read(self, query: str, steps: Sequence[Step], context: str = "") -> Reading | str:
        """Score each step, or say why the gate abstains."""
        if not any(map(str.isalnum, query)):
            return UNACCOUNTED
        try:
            outputs = self._run(query, steps, context)
            if "unaccounted" not in outputs:  # a user's weights from before that head
                outputs["unaccounted"] = load_encoder()._run(query, steps, context)["unaccounted"]
        except CannotRead as error:
            return str(error)
        if expit(outputs["unaccounted"].max()) >= UNACCOUNTED_THRESHOLD:
            return UNACCOUNTED
        return reading_from(steps, outputs["logits"][0], outputs["vectors"][0])

    def acting(self, steps: Sequence[Step]) -> set[int]:
        """The steps that act. A task can hide what its tool does, so a tool is also read alone."""
        with_tools = (s for s in steps[:MAX_STEPS_FOR_ACTS] if s.tool and s.tool != NO_TOOL)
        return self._acting_tasks(steps) | {s.number for s in with_tools if self._tool_acts(s.tool)}

    def _read_tool(self, tool: str | None) -> bool:
        return bool(self._acting_tasks([Step(number=1, task=f"Call {tool}", agent="")]))

    def _acting_tasks(self, steps: Sequence[Step]) -> set[int]:
        """Where the gate cannot read the steps, any of them may act."""
        found = {step.number for step in steps}
        for start in range(0, min(len(steps), MAX_STEPS_FOR_ACTS), MAX_STEPS):
            some = steps[start : start + MAX_STEPS]
            with suppress(CannotRead):
                chances = expit(self._run("", some)["acts"][0])
                for step, chance in zip(some, chances, strict=True):
                    if chance < ACTS_THRESHOLD:
                        found.discard(step.number)
        return found

    def _run(self, query: str, steps: Sequence[Step], context: str = "") -> dict[str, np.ndarray]:
        """The network's outputs by name, with those of all the plan's windows side by side."""
        windows = lay_out(self.tokenizer, query, steps, context)
        if any(map(_in_another_script, [query, context, *map(step_text, steps)])):
            raise CannotRead(OTHER_LANGUAGE)
        by_window = [self._session.run(None, as_arrays([window])) for window in windows]
        names = [output.name for output in self._session.get_outputs()]
        outputs = dict(zip(names, map(np.hstack, zip(*by_window, strict=True)), strict=True))
        if outputs["foreign"].max() > 0:
            raise CannotRead(OTHER_LANGUAGE)
        return outputs


def query_digest(query: str) -> str:
    return sha256(wording(query).encode(errors="replace")).hexdigest()[:12]


def reading_from(steps: Sequence[Step], logits: np.ndarray, vectors: np.ndarray) -> Reading:
    """From the network's two logits a step: that it is a goal, and that a goal needs it."""
    own = np.logaddexp.reduce(logits.astype(float), axis=1)
    needed = np.logaddexp.reduce(np.where(reach(steps), own, -np.inf), axis=1)
    # Some step is needed. Where the network doubts them all, it has not understood the query.
    needed -= min(0, needed.max())
    caution = MIDDLE_CAUTION if any(step.depends_on for step in steps) else UNDECLARED_CAUTION
    likeliest_from_here = np.maximum.accumulate(needed[::-1])[::-1]
    needed = np.minimum(needed + caution, likeliest_from_here)
    return Reading(expit(needed).tolist(), expit(logits[:, 0]).tolist(), vectors)


def _in_another_script(text: str) -> bool:
    """A lone sign, such as the Greek letter of a unit, is no word."""
    if text.isascii():
        return False
    other = [
        letter.isalpha() and not unicodedata.name(letter, "").startswith("LATIN")
        for letter in unicodedata.normalize("NFKC", text)
    ]
    return any(first and second for first, second in pairwise(other))


def load_encoder(folder: Path | None = None) -> Encoder:
    """The shipped gate, or one that `spin-dspy train` wrote. Each is loaded once."""
    folder = SHIPPED if folder is None else Path(folder).absolute()
    files = [folder / NETWORK_FILE, folder / SETTINGS_FILE]
    return _load(folder, tuple(file.stat().st_mtime_ns for file in files if file.exists()))


@lru_cache(maxsize=4)
def _load(folder: Path, written_at: tuple[int, ...]) -> Encoder:
    return Encoder(folder)


# From text to windows


class CannotRead(Exception):
    """The text is too long for the gate, or in another language. The message says which."""


@dataclass
class Window:
    tokens: list[int]
    marks: list[tuple[int, int, int]]
    spans: list[tuple[int, int]] = field(default_factory=list)  # the positions of each step


def step_text(step: Step) -> str:
    """The task, with any arguments that it does not spell out. Calls are split into words."""
    values = [
        value if isinstance(value, str) else json.dumps(value, default=str, ensure_ascii=False)
        for value in (step.args or {}).values()
    ]
    unsaid = ", ".join(value for value in values if value not in step.task)
    text = f"{step.task}({unsaid})" if unsaid else step.task
    return _CALL_PUNCTUATION.sub(" ", text) if unsaid or _CALL.search(text) else text


def reach(steps: Sequence[Step]) -> np.ndarray:
    """`reach[i, j]` is true if the step at position j is step i, or needs it, directly or not."""
    reached = np.eye(len(steps), dtype=bool)
    for position, named in enumerate(prerequisites(steps).values()):
        for earlier in range(position):
            if steps[earlier].number in named:
                reached[:, position] |= reached[:, earlier]
    return reached


def lay_out(
    tokenizer: Tokenizer, query: str, steps: Sequence[Step], context: str = ""
) -> list[Window]:
    """Raises `CannotRead` if the query and context, or any one step behind them, is too long."""
    if len(steps) > MAX_STEPS:
        raise CannotRead(f"the plan has {len(steps)} steps, and the gate reads {MAX_STEPS}")
    # Where a draft gives no expected output, `mend` copies the task there. It is read once.
    expected = ["" if step.expected_output == step.task else step.expected_output for step in steps]
    texts = [query, context, *map(step_text, steps), *expected]
    if sum(map(len, texts)) > MAX_CHARACTERS:
        raise CannotRead(f"the query and plan have more than {MAX_CHARACTERS:,} characters")
    asked, earlier, *rest = (_tokens(tokenizer, text) for text in texts)
    if (length := len(asked) + len(earlier)) > QUERY_TOKENS:
        subject = "the query and its context have" if earlier else "the query has"
        raise CannotRead(f"{subject} {length} tokens, and the gate reads {QUERY_TOKENS}")
    tasks, outputs = rest[: len(steps)], rest[len(steps) :]
    start, colon, end = tokenizer.encode(":").ids  # [CLS] : [SEP]
    bodies = [
        [*task, *([colon, *output] if output else []), end]
        for task, output in zip(tasks, outputs, strict=True)
    ]

    in_steps = Counter(token for body in bodies for token in set(body))
    if earlier:
        earlier.append(end)
    head = [start, *earlier, *asked, end]
    head_marks = [
        (_IN_QUERY + min(in_steps[token], 3), 0, _IN_CONTEXT if 0 < at <= len(earlier) else 0)
        for at, token in enumerate(head)
    ]
    windows: list[Window] = []
    all_marks = _step_marks({*asked, *earlier[:-1]}, steps, tasks, bodies)
    for step, body, marks in zip(steps, bodies, all_marks, strict=True):
        if len(head) + len(body) > WINDOW_TOKENS:
            raise CannotRead(
                f"step {step.number} and the query have {len(head) + len(body)} tokens, "
                f"and the gate reads {WINDOW_TOKENS} at once"
            )
        if not windows or len(windows[-1].tokens) + len(body) > WINDOW_TOKENS:
            windows.append(Window(list(head), list(head_marks)))
        window = windows[-1]
        window.spans.append((len(window.tokens), len(window.tokens) + len(body)))
        window.tokens += body
        window.marks += marks
    return windows


def _tokens(tokenizer: Tokenizer, text: str) -> list[int]:
    # The tokenizer rejects the lone surrogates that JSON logs can hold.
    return tokenizer.encode(text.encode(errors="replace").decode(), add_special_tokens=False).ids


def _step_marks(
    asked: set[int], steps: Sequence[Step], tasks: list[list[int]], bodies: list[list[int]]
) -> Iterator[list[tuple[int, int, int]]]:
    reached = reach(steps)
    last_seen = {token: position for position, body in enumerate(bodies) for token in body}
    seen: set[int] = set()
    for position, body in enumerate(bodies):
        is_used, uses = reached[position].sum() > 1, reached[:, position].sum() > 1
        role = _ROLE + int(8 * is_used + 4 * uses) + 2 * (position == len(steps) - 1)
        number = _NUMBER + min(position, MARKS - _NUMBER - 2 + position % 2)
        yield [
            (
                _IN_STEP
                + 4 * (token in asked)
                + 2 * (token in seen)
                + (last_seen[token] > position),
                role + (index >= len(tasks[position])),
                number,
            )
            for index, token in enumerate(body)
        ]
        seen.update(body)


def as_arrays(windows: Sequence[Window]) -> dict[str, np.ndarray]:
    """The network's inputs, padded with zeros. `pooling` averages the tokens of each step."""
    length = max(len(window.tokens) for window in windows)
    most_steps = max(len(window.spans) for window in windows)
    tokens = np.zeros((len(windows), length), np.int64)
    marks = np.zeros((len(windows), length, 3), np.int64)
    pooling = np.zeros((len(windows), most_steps, length), np.float32)
    for row, window in enumerate(windows):
        tokens[row, : len(window.tokens)] = window.tokens
        marks[row, : len(window.marks)] = window.marks
        for step, (start, end) in enumerate(window.spans):
            pooling[row, step, start:end] = 1 / (end - start)
    return {"tokens": tokens, "marks": marks, "pooling": pooling}
