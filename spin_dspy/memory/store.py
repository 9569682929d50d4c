"""What the simulator remembers of logged steps, and the contract of a store for them."""

import hashlib
import json
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Protocol

from spin_dspy.data.prefixes import clip
from spin_dspy.data.runs import Run, Status, StepRecord
from spin_dspy.errors import InputError

OUTCOME_CHARACTERS = 200


@dataclass(frozen=True, slots=True)
class LoggedStep:
    """A step that was executed once, with the start of its output and its logged grade."""

    task: str
    agent: str
    outcome: str
    status: Status | None
    scenario: str

    def digest(self) -> bytes:
        """The step's identity. Every store breaks ties by it, whatever the order of adding."""
        return digest_of(self.task, self.agent, self.outcome, self.status, self.scenario)


class Memory(Protocol):
    """A set of logged steps. It may be shared by threads, and a deep copy is the same store."""

    def add(self, steps: Iterable[LoggedStep]) -> None:
        """Store the steps that are not there yet."""

    def nearest(
        self, task: str, agent: str, k: int = 5, exclude_scenario: str | None = None
    ) -> list[LoggedStep]:
        """Return up to `k` steps, the most similar first, none from `exclude_scenario`."""

    def __len__(self) -> int: ...


def digest_of(*texts: str | None) -> bytes:
    return hashlib.sha256(json.dumps(texts).encode()).digest()[:16]


def search_text(task: str, agent: str) -> str:
    """The text whose embedding stands for a step. The encoder ignores case and spacing."""
    return " ".join(f"{task} ({agent})".lower().split())


def logged_steps(runs: Iterable[Run]) -> list[LoggedStep]:
    """Return the distinct executed steps of the runs, in order."""
    steps = (
        LoggedStep(step.task, step.agent, _outcome(step), _status(step), run.scenario)
        for run in runs
        for step in run.steps
        if step.state in ("done", "failed")
    )
    return list(dict.fromkeys(steps))


def _outcome(step: StepRecord) -> str:
    return clip(f"Error: {step.error}" if step.error else step.output or "", OUTCOME_CHARACTERS)


def _status(step: StepRecord) -> Status | None:
    return step.grade or ("not accomplished" if step.state == "failed" else None)


def open_memory(url: str | None, name: str = "default") -> Memory:
    """Return an empty embedded store, or the memory called `name` in the Postgres at `url`."""
    if url is None:
        from spin_dspy.memory.embedded import EmbeddedMemory

        return EmbeddedMemory()
    if not url.startswith(("postgresql://", "postgres://")):
        # The text is left out of the message, since it may hold a password.
        raise InputError("the memory's URL must look like postgresql://user@host:5432/database")
    from spin_dspy.memory.postgres import PostgresMemory

    return PostgresMemory(url, name)
