"""The record of a step that is being executed, and its output as text."""

from dataclasses import dataclass
from typing import Any

import pydantic_core

from spin_dspy.data.runs import StepRecord
from spin_dspy.plan.steps import Step

ENDED = ("done", "failed", "skipped")
TIMED_OUT = "no result within"
NEEDS = "it needs step"
FOLLOWS = "it follows step"
NOT_RESTORED = "whose output the journal could not restore"


@dataclass(frozen=True)
class Unrestored:
    """In a resumed run, stands for an output that was not plain JSON. No agent is given one."""

    type_name: str
    text: str


def as_text(value: Any) -> str:
    """Write whatever an agent returned as text: JSON where it has such a form."""
    if value is None:
        return ""
    if isinstance(value, str):
        return value
    if isinstance(value, Unrestored):
        return value.text
    try:
        return pydantic_core.to_json(value, fallback=str).decode()
    except ValueError:  # cycles, or bytes that are not text
        return repr(value)


class LiveRecord(StepRecord):
    """`output` is the object that the agent returned. `error` also says why it was skipped."""

    output: Any = None
    acts: bool | None = False  # None while a tool that acts could still be picked for the step
    plan: int = 1  # the first step of its plan. Each fallback is a plan of its own.

    def changed(self, **fields: Any) -> "LiveRecord":
        return self.model_copy(update=fields)

    @property
    def step(self) -> Step:
        return Step(**{name: getattr(self, name) for name in Step.model_fields})

    @property
    def text(self) -> str:
        return as_text(self.output)

    @property
    def may_act(self) -> bool:
        return self.acts is not False

    @property
    def timed_out(self) -> bool:
        return self.state == "failed" and (self.error or "").startswith(TIMED_OUT)

    @property
    def fell_short(self) -> bool:
        """Whether it failed, or was held up by another step. Being cut is neither."""
        held_up = self.state == "skipped" and (self.error or "").startswith((NEEDS, FOLLOWS))
        return held_up or self.state == "failed"

    def as_logged(self) -> StepRecord:
        """The record as a log reader would give it, with its output as text."""
        unset = self.output is None and self.state != "done"
        return StepRecord(**{**dict(self), "output": None if unset else self.text})
