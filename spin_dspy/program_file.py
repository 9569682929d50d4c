"""The compiled program's file: one JSON object, with no pickle, key or machine path."""

import json
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ValidationError

from spin_dspy.errors import InputError, first_fault
from spin_dspy.files import MEGABYTE, read_text
from spin_dspy.lm.identity import ModelIdentity
from spin_dspy.memory.store import LoggedStep
from spin_dspy.modules.gate.gate import Gate
from spin_dspy.modules.gate.outputs import OutputGate
from spin_dspy.modules.prompted import PromptState
from spin_dspy.modules.settings import Settings
from spin_dspy.modules.stop_rule import StopRule

FORMAT = "spin-program"
VERSION = 1
MAX_BYTES = 200 * MEGABYTE


class Origin(BaseModel):
    """Where a program came from."""

    model: ModelIdentity | None = None
    variant: str | None = None  # of the critic
    synthetic: bool = False
    trained_on: list[str] = []  # hashes of the questions
    memory_name: str | None = None  # set where the memory is in Postgres


class ProgramFile(BaseModel):
    format: Literal["spin-program"] = "spin-program"
    version: int = VERSION
    origin: Origin
    settings: Settings
    agents: dict[str, str]
    planner: PromptState | None  # None: the starter planner
    repair: PromptState
    simulator: PromptState
    critic: PromptState
    paper_critic: bool
    logprobs: bool
    rule: StopRule | None
    gate: Gate | None
    output_gate: OutputGate | None
    memory: list[LoggedStep]


def parse_program(state: Any, source: str) -> ProgramFile:
    if not isinstance(state, dict) or state.get("format") != FORMAT:
        raise InputError(f"{source}: not a program that spin-dspy compiled")
    if state.get("version") != VERSION:
        raise InputError(
            f"{source}: format version {state.get('version')!r:.20}, and this spin-dspy reads "
            f"version {VERSION}; upgrade spin-dspy"
        )
    try:
        return ProgramFile.model_validate(state)
    except ValidationError as error:
        raise InputError(f"{source}: damaged at {first_fault(error)}") from error


def read_program(path: Path) -> ProgramFile:
    text = read_text(path, MAX_BYTES)
    try:
        state = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path}: not a compiled program, or a damaged one: {error}") from error
    return parse_program(state, str(path))
