"""The program as an MLflow pyfunc model. Registered models name this module, so it cannot move."""

import os
import pkgutil
import sys
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING, Any

from spin_dspy.errors import InputError, ModelError, SpinError
from spin_dspy.integrations.wheel import pinned_requirements, write_wheel
from spin_dspy.loading import load
from spin_dspy.mlflow_store import PROGRAM_ARTIFACT
from spin_dspy.plan.steps import Plan, Step
from spin_dspy.plan.text import render
from spin_dspy.program import Spin

if TYPE_CHECKING:
    from mlflow.models import ModelSignature

CRITIC_VARIABLE = "SPIN_DSPY_CRITIC"  # MODULE:NAME of an instance of the user's own critic


class SpinModel:
    def __init__(self, spin: Spin) -> None:
        self.spin = spin

    def get_raw_model(self) -> Spin:
        return self.spin

    def predict(self, rows: Any, params: dict[str, Any] | None = None) -> list[dict[str, Any]]:
        """MLflow has checked the rows against the signature, and made a DataFrame of them."""
        from mlflow.exceptions import MlflowException
        from mlflow.protos.databricks_pb2 import INVALID_PARAMETER_VALUE, TEMPORARILY_UNAVAILABLE

        # MLflow fills in each default, which must not override the program's own setting.
        changes = {name: value for name, value in (params or {}).items() if value}
        results = []
        for number, row in enumerate(rows.to_dict("records"), 1):
            try:
                spin = self.spin.with_settings(**changes) if changes else self.spin
                results.append(spin(**_arguments(row)).as_json())
            except SpinError as error:  # the server would hide the cause of any other kind
                outage = any(isinstance(each, ModelError) for each in (error, error.__cause__))
                code = TEMPORARILY_UNAVAILABLE if outage else INVALID_PARAMETER_VALUE
                raise MlflowException(f"row {number}: {error}", code) from error
        return results


def _arguments(row: dict[str, Any]) -> dict[str, Any]:
    """pandas fills a cell that a row left out with NaN, and may hold a list as an array."""
    plain = {name: cell.tolist() if hasattr(cell, "tolist") else cell for name, cell in row.items()}
    given = {name: None if cell != cell else cell for name, cell in plain.items()}
    return {**given, "agents": given.get("agents") or None}


def _load_pyfunc(path: str) -> SpinModel:
    name = os.environ.get(CRITIC_VARIABLE)
    try:
        critic = pkgutil.resolve_name(name) if name else None
    except (ImportError, AttributeError, ValueError) as error:
        raise InputError(f"{CRITIC_VARIABLE}={name}: {error}") from error
    return SpinModel(load(path, critic=critic))


def save_model(spin: Spin, folder: Path) -> None:
    """Write the model: the program's JSON, and this package as a wheel, since no index has it."""
    import mlflow

    extras = ["postgres"] * bool(spin.origin.memory_name) + ["litellm"] * ("litellm" in sys.modules)
    with tempfile.TemporaryDirectory() as scratch:
        spin.save(program := Path(scratch, PROGRAM_ARTIFACT))
        wheel = write_wheel(Path(scratch))
        mlflow.pyfunc.save_model(
            str(folder),
            loader_module=__name__,
            data_path=str(program),
            code_paths=[str(wheel)],
            signature=_signature(),
            input_example=_example(spin),
            pip_requirements=[*pinned_requirements(extras), f"code/{wheel.name}"],
            uv_project_path=scratch,  # else MLflow uploads whatever uv project is in this folder
        )


def _example(spin: Spin) -> list[dict[str, str]]:
    """It names one of the program's agents, so that it is valid as it stands."""
    agent = spin.agents[0].name
    steps = [
        Step(number=1, task="List the open tickets", agent=agent, expected_output="The tickets"),
        Step(number=2, task="Close them", agent=agent, depends_on=[1], expected_output="A receipt"),
    ]
    return [{"query": "Which tickets are open?", "draft": render(Plan(steps=steps))}]


def _signature() -> "ModelSignature":
    from mlflow.models import ModelSignature
    from mlflow.types.schema import (
        AnyType,
        Array,
        ColSpec,
        DataType,
        ParamSchema,
        ParamSpec,
        Schema,
    )

    inputs = [
        ColSpec(DataType.string, "query"),
        ColSpec(AnyType(), "draft", required=False),
        # With no Array among the columns, MLflow would take a lone row's steps for several rows.
        ColSpec(Array(DataType.string), "agents", required=False),
    ]
    outputs = [
        *(ColSpec(Array(AnyType()), name) for name in ("steps", "skipped", "verdicts")),
        *(ColSpec(AnyType(), name) for name in ("plan", "reasons", "kept")),
        ColSpec(DataType.string, "text"),
        ColSpec(DataType.boolean, "shadowed"),
        ColSpec(DataType.string, "failure", required=False),
        ColSpec(DataType.long, "version"),
    ]
    params = [ParamSpec("fail_open", "boolean", False), ParamSpec("time_limit", "double", 0.0)]
    return ModelSignature(Schema([*inputs]), Schema([*outputs]), ParamSchema(params))
