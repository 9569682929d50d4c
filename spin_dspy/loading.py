"""Loading a compiled program: from a file, from MLflow, or the shipped one."""

import logging
import tempfile
from pathlib import Path

import dspy

from spin_dspy.lm.models import choose_model
from spin_dspy.modules.plan_critic import PlanCritic
from spin_dspy.modules.starter import starter_planner
from spin_dspy.program import Spin
from spin_dspy.scorers.cascade import Rule
from spin_dspy.scorers.general import GeneralGate

SURELY_NEEDED = 0.97  # the gate's score from which the shipped program does not ask the critic
MLFLOW_SCHEMES = ("runs:/", "models:/")

logger = logging.getLogger(__name__)


def load(
    path: str | Path | None = None,
    lm: dspy.BaseLM | str | None = None,
    memory: str | None = None,
    critic: dspy.Module | None = None,
) -> Spin:
    """Load a file, `runs:/RUN_ID` or `models:/NAME@ALIAS`; with no path, the shipped program.

    `lm` replaces the model that it was compiled on. `memory` is the Postgres URL for a program
    that was compiled with one, which is never saved since it may hold a password. `critic` is a
    new instance of your own module, for a program that was compiled with one.
    """
    spin = Spin(choose_model(lm) if isinstance(lm, str) else lm)
    if path is None:
        return _as_shipped(spin)
    spin.critic = critic or spin.critic
    if str(path).startswith(MLFLOW_SCHEMES):
        from spin_dspy.mlflow_store import download_program

        with tempfile.TemporaryDirectory() as folder:
            spin.load(download_program(str(path), Path(folder)), memory)
    else:
        spin.load(path, memory)
    if spin.origin.variant and spin.rule.risk is None:
        logger.warning("%s: this program is not calibrated, so it promises no risk.", path)
    return spin


def _as_shipped(spin: Spin) -> Spin:
    """The general gate, and with a capable model the plan critic where the gate is unsure."""
    spin.planner, spin.critic, spin.gate = starter_planner(), PlanCritic(), GeneralGate.of()
    low = spin.gate.encoder.threshold
    spin.rule = Rule(gate_threshold=low).cascade(low, SURELY_NEEDED).at(SURELY_NEEDED)
    spin.settings = spin.settings.changed(stand_in=True)  # no calls to the simulator
    return spin
