"""What the simulator remembers of logged steps."""

import hashlib
import json
from collections.abc import Iterable
from dataclasses import dataclass

from spin_dspy.clipping import clip
from spin_dspy.data.runs import Run, Status, StepRecord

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
