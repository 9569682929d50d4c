"""The shadow log: plans that were kept whole, with the cut that would have been made."""

import json
import logging
import uuid
from collections.abc import Collection, Sequence
from pathlib import Path

from filelock import FileLock

from spin_dspy.data.readers.minimal import as_minimal
from spin_dspy.data.runs import Run, StepRecord
from spin_dspy.plan.steps import Step

logger = logging.getLogger(__name__)


def log_shadow(path: Path, query: str, steps: Sequence[Step], kept: Collection[int]) -> None:
    """Append a run in the minimal form, which `label` and `compile` read."""
    records = [StepRecord(**step.model_dump()) for step in steps]
    run = Run(query, records, name=f"shadow-{uuid.uuid4().hex[:12]}", source="shadow")
    skipped = [step.number for step in steps if step.number not in kept]
    line = json.dumps({**as_minimal(run), "would_keep": max(kept), "would_skip": skipped})
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(path.with_name(f".{path.name}.lock")), path.open("a") as file:
            file.write(line + "\n")
    except OSError as error:
        # A full disk must not take down the plans that shadow mode is there to protect.
        logger.warning("%s: the shadow log cannot be written: %s", path, error.strerror)
