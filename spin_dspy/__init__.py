"""Validate, mend and shorten LLM plans. The names listed here are the public interface."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from spin_dspy import metrics
    from spin_dspy.errors import InputError, ModelError, SpinError
    from spin_dspy.execution.attempt import idempotency_key
    from spin_dspy.execution.executor import execute
    from spin_dspy.execution.resuming import Happened
    from spin_dspy.loading import load
    from spin_dspy.optimizers.api import SpinCompiler, compile
    from spin_dspy.plan.agents import Agent
    from spin_dspy.plan.mend import mend
    from spin_dspy.plan.problems import InvalidPlan
    from spin_dspy.plan.steps import Plan, Step
    from spin_dspy.plan.validate import validate
    from spin_dspy.program import Spin

__all__ = [
    "Agent",
    "Happened",
    "InputError",
    "InvalidPlan",
    "ModelError",
    "Plan",
    "Spin",
    "SpinCompiler",
    "SpinError",
    "Step",
    "compile",
    "execute",
    "idempotency_key",
    "load",
    "mend",
    "metrics",
    "validate",
]

# Imported on first use, so that checking a plan never waits for DSPy or MLflow.
_HOMES = {
    "Agent": "plan.agents",
    "Happened": "execution.resuming",
    "InputError": "errors",
    "InvalidPlan": "plan.problems",
    "ModelError": "errors",
    "Plan": "plan.steps",
    "Spin": "program",
    "SpinCompiler": "optimizers.api",
    "SpinError": "errors",
    "Step": "plan.steps",
    "compile": "optimizers.api",
    "execute": "execution.executor",
    "idempotency_key": "execution.attempt",
    "load": "loading",
    "mend": "plan.mend",
    "validate": "plan.validate",
}


def __getattr__(name: str) -> Any:
    if name == "metrics":
        return import_module(f"{__name__}.metrics")
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
