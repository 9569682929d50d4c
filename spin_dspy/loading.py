"""Loading a compiled program: from a file, from MLflow, or the shipped one."""

import logging
import tempfile
from pathlib import Path

import dspy

from spin_dspy.lm.models import choose_model
from spin_dspy.program import Spin

SHIPPED = Path(__file__).with_name("shipped.json")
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
            spin.load(download_program(str(path), Path(folder)), memory)
    else:
        spin.load(SHIPPED if path is None else path, memory)
    if spin.origin.variant and spin.rule.risk is None:
        logger.warning("%s: this program is not calibrated, so it promises no risk.", path)
    return spin
