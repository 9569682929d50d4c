"""Making many model calls: side by side, with progress, and never past a failing model."""

import contextvars
import logging
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import TypeVar

import dspy

from spin_dspy.errors import ModelError
from spin_dspy.lm.exchange import BadReply
from spin_dspy.lm.usage import Meter, Usage, active_meters, metered
from spin_dspy.scorers.critics import call

PROGRESS_SECONDS = 15
TOLERATED_BAD_SHARE = 0.1
FEWEST_TO_JUDGE = 30  # calls; below this, up to three bad replies are let pass

logger = logging.getLogger(__name__)
Item = TypeVar("Item")
Value = TypeVar("Value")


@dataclass(frozen=True)
class Call:
    """One call of a module. `prediction` is None after a bad reply."""

    prediction: dspy.Prediction | None
    usage: Usage
    prompt: list[dict[str, str]]
    reply: str
    started: float
    seconds: float
    failure: str = ""  # why there is no prediction


def require_health(meter: Meter) -> None:
    """Raise what an optimizer may have swallowed, so that nothing merely looks compiled."""
    if meter.outage:
        raise meter.outage
    bad = len(meter.bad_replies)
    if bad > TOLERATED_BAD_SHARE * max(bad + meter.answered, FEWEST_TO_JUDGE):
        raise ModelError(
            f"{bad} of {bad + meter.answered} replies were unusable, even on a second try. "
            f"The last: {meter.bad_replies[-1]}"
        )


def call_module(module: dspy.Module, inputs: Mapping[str, object]) -> Call:
    started, failure = time.time(), ""
    with metered() as meter:
        try:
            prediction = call(module, **inputs)
        except BadReply as error:
            prediction, failure = None, str(error)
    for outer in active_meters():
        require_health(outer)
    prompt, reply = meter.last_exchange or ([], "")
    return Call(prediction, meter.usage, prompt, reply, started, time.time() - started, failure)


class CallCache:
    """Remembers every call of a module, so that a compile pays for none twice."""

    def __init__(self) -> None:
        self._calls: dict[dspy.Module, dict[str, Call]] = {}

    def ask(
        self, used: list[Usage], module: dspy.Module, inputs: Mapping[str, object]
    ) -> dspy.Prediction:
        """Adds to `used` what the call would cost at run time."""
        calls, key = self._calls.setdefault(module, {}), repr(inputs)
        if key not in calls:
            calls[key] = call_module(module, inputs)
        used.append(calls[key].usage)
        if (prediction := calls[key].prediction) is None:
            raise BadReply(calls[key].failure)
        return prediction

    def calls_of(self, module: dspy.Module) -> list[Call]:
        return list(self._calls.get(module, {}).values())


def map_with_progress(
    work: Callable[[Item], Value], items: Sequence[Item], threads: int, label: str
) -> list[Value]:
    pool = ThreadPoolExecutor(threads)
    started = reported = time.monotonic()
    values: list[Value] = []
    try:
        # Each job gets the caller's context, which holds the model and the meters.
        jobs = [pool.submit(contextvars.copy_context().run, work, item) for item in items]
        for job in jobs:
            values.append(job.result())
            if (now := time.monotonic()) - reported > PROGRESS_SECONDS:
                left = (now - started) * (len(items) / len(values) - 1)
                logger.info(
                    "  %s: %d of %d, about %.0f s left", label, len(values), len(items), left
                )
                reported = now
    finally:
        pool.shutdown(cancel_futures=True)
    return values
