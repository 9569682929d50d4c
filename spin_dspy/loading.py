"""Loading a compiled program: from a file, from MLflow, or the shipped one."""

import logging
import os
import tempfile
from pathlib import Path

import dspy

from spin_dspy.errors import InputError
from spin_dspy.lm.models import choose_model
from spin_dspy.memory.store import open_memory
from spin_dspy.program import Spin

SHIPPED = Path(__file__).with_name("shipped.json")
MEMORY_VARIABLE = "SPIN_DSPY_MEMORY"
MLFLOW_SCHEMES = ("runs:/", "models:/")

logger = logging.getLogger(__name__)


def load(
    path: str | Path | None = None, lm: dspy.BaseLM | str | None = None, memory: str | None = None
) -> Spin:
    """Load a file, `runs:/RUN_ID` or `models:/NAME@ALIAS`; with no path, the shipped program.

    `lm` replaces the model that it was compiled on. `memory` is the Postgres URL for a program
    that was compiled with one, which is never saved since it may hold a password.
    """
    spin = Spin(choose_model(lm) if isinstance(lm, str) else lm)
    if str(path).startswith(MLFLOW_SCHEMES):
        from spin_dspy.mlflow_store import download_program

        with tempfile.TemporaryDirectory() as folder:
            spin.load(download_program(str(path), Path(folder)))
    else:
        spin.load(SHIPPED if path is None else path)
    if spin.stopper.rule and spin.stopper.rule.risk is None:
        logger.warning("%s: this variant was not chosen, so no risk is promised for it.", path)
    if name := spin.origin.memory_name:
        url = memory or os.environ.get(MEMORY_VARIABLE)
        if not url:
            raise InputError(f"{path}: its memory is in Postgres; set {MEMORY_VARIABLE} to the URL")
        spin.stopper.memory = open_memory(url, name)
        if not len(spin.stopper.memory):
            raise InputError(f"{path}: that Postgres does not hold this program's memory, {name}")
    return spin
