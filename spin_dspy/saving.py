"""The compiled program's file: one JSON object, with no pickle, key or machine path."""

import json
import logging
import math
import os
from pathlib import Path
from typing import Any, Literal, TypeVar

from pydantic import BaseModel, ValidationError

from spin_dspy.errors import InputError, first_fault
from spin_dspy.files import MEGABYTE, read_text
from spin_dspy.lm.identity import ModelIdentity
from spin_dspy.memory.store import EmbeddedMemory, LoggedStep, Memory, open_memory
from spin_dspy.modules.critic import Critic
from spin_dspy.modules.planner import Planner, Repair
from spin_dspy.modules.prompted import Prompted, PromptState
from spin_dspy.modules.settings import Settings
from spin_dspy.modules.simulator import Simulator
from spin_dspy.modules.starter import starter_planner
from spin_dspy.plan.agents import Agent
from spin_dspy.scorers.cascade import Decider, Rule
from spin_dspy.scorers.linear.band import Band
from spin_dspy.scorers.linear.gate import Gate
from spin_dspy.scorers.linear.outputs import OutputGate

FORMAT = "spin-program"
VERSION = 2
MAX_BYTES = 200 * MEGABYTE
MEMORY_VARIABLE = "SPIN_DSPY_MEMORY"

logger = logging.getLogger(__name__)
Module = TypeVar("Module", bound=Prompted)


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
    rule: Rule
    gate: Gate | None
    output_gate: OutputGate | None
    memory: list[LoggedStep]


def parse_program(state: Any, source: str) -> ProgramFile:
    if not isinstance(state, dict) or state.get("format") != FORMAT:
        raise InputError(f"{source}: not a program that spin-dspy compiled")
    if state.get("version") not in (1, VERSION):
        raise InputError(
            f"{source}: format version {state.get('version')!r:.20}, and this spin-dspy reads "
            f"up to version {VERSION}; upgrade spin-dspy"
        )
    try:
        return ProgramFile.model_validate(_upgraded(state) if state["version"] == 1 else state)
    except ValidationError as error:
        raise InputError(f"{source}: damaged at {first_fault(error)}") from error


class _Version1(BaseModel):
    rule: Band | None


def _upgraded(state: dict[str, Any]) -> dict[str, Any]:
    """Version 1 stopped where a prefix's score reached its threshold, so that is turned round."""
    rule = Rule()
    if band := _Version1.model_validate(state).rule:
        threshold = min(max(math.nextafter(1 - band.threshold, 1), 0), 1)
        asks = band.low < band.threshold <= band.high
        decider: Decider = "critic" if not state.get("gate") else "cascade" if asks else "gate"
        rule = Rule(decider=decider, threshold=threshold, risk=band.risk, version1=band)
    return {**state, "version": VERSION, "rule": rule}


def read_program(path: Path) -> ProgramFile:
    text = read_text(path, MAX_BYTES)
    try:
        state = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path}: not a compiled program, or a damaged one: {error}") from error
    return parse_program(state, str(path))


def snapshot(spin: Any) -> ProgramFile:
    planner = spin.planner.state()
    return ProgramFile(
        origin=spin.origin,
        # Where the shadow log goes is a matter of the machine.
        settings=spin.settings.changed(shadow_log=Settings().shadow_log),
        agents={agent.name: agent.description for agent in spin.agents},
        planner=None if planner == starter_planner().state() else planner,
        repair=spin.repair.state(),
        simulator=spin.simulator.state(),
        critic=spin.critic.state(),
        paper_critic=spin.critic.paper,
        logprobs=spin.critic.logprobs,
        rule=spin.rule,
        gate=spin.gate,
        output_gate=spin.output_gate,
        memory=spin.memory.steps if isinstance(spin.memory, EmbeddedMemory) else [],
    )


def restore(spin: Any, saved: ProgramFile, memory_url: str | None = None) -> None:
    """Every part is built before any is set, so a load that fails changes nothing."""
    vars(spin).update(
        origin=saved.origin,
        settings=saved.settings,
        agents=[Agent(name, description) for name, description in saved.agents.items()],
        planner=_restored(Planner(), saved.planner) if saved.planner else starter_planner(),
        repair=_restored(Repair(), saved.repair),
        simulator=_restored(Simulator(), saved.simulator),
        critic=_restored(Critic(saved.paper_critic, saved.logprobs), saved.critic),
        rule=saved.rule,
        gate=saved.gate,
        output_gate=saved.output_gate,
        memory=_memory(saved, memory_url or os.environ.get(MEMORY_VARIABLE)),
    )


def _memory(saved: ProgramFile, url: str | None) -> Memory | None:
    if not (name := saved.origin.memory_name):
        return EmbeddedMemory(saved.memory) if saved.memory else None
    if not url:
        raise InputError(f"this program's memory is in Postgres; set {MEMORY_VARIABLE} to the URL")
    if not (memory := open_memory(url, name)):
        raise InputError(f"that Postgres does not hold this program's memory, {name}")
    return memory


def _restored(module: Module, state: PromptState) -> Module:
    if state.signature != module.fingerprint():
        logger.warning(
            "The %s's fields have changed since this program was compiled; compile it again.",
            type(module).__name__.lower(),
        )
    return module.restored(state)
