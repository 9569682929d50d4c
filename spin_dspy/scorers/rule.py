"""Who decides, and at what threshold. This is what calibration sets."""

from typing import Literal

from pydantic import BaseModel, ConfigDict, Field

from spin_dspy.scorers.critics import OWN_WORD
from spin_dspy.scorers.linear.band import Band

Decider = Literal["gate", "critic", "cascade"]


class Rule(BaseModel):
    """The default is the paper's: the critic's own word decides."""

    model_config = ConfigDict(frozen=True)

    decider: Decider = "critic"
    threshold: float = Field(default=OWN_WORD, ge=0, le=1)  # at 0, every step is kept
    risk: float | None = None  # what the threshold was calibrated for
    low: float = 0.0  # the cascade's band of gate scores
    high: float = 0.0
    version1: Band | None = None  # how a version 1 program weighs its critic's answers
