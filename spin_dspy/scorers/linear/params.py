"""What the gates' saved parts have in common."""

from typing import Annotated

import numpy as np
from pydantic import AfterValidator, BaseModel, ConfigDict

DECIMALS = 5  # keeps the file small; rounding at creation makes a saved gate equal the fitted one

Vector = Annotated[list[float], AfterValidator(lambda values: np.round(values, DECIMALS).tolist())]


class FittedParams(BaseModel):
    """A part of a fitted model. It holds finite numbers, and never text from the logs."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False, extra="forbid")


def probability(log_odds: np.ndarray) -> np.ndarray:
    return np.exp(-np.logaddexp(0, -log_odds))
