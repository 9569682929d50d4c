"""Between a program in memory and its file."""

import logging
import os
from typing import TYPE_CHECKING, TypeVar

from spin_dspy.errors import InputError
from spin_dspy.memory.store import EmbeddedMemory, Memory, open_memory
from spin_dspy.modules.critic import Critic
from spin_dspy.modules.drafter import Drafter
from spin_dspy.modules.planner import Planner, Repair
from spin_dspy.modules.prompted import Prompted, PromptState
from spin_dspy.modules.settings import Settings
from spin_dspy.modules.simulator import Simulator
from spin_dspy.modules.starter import starter_planner
from spin_dspy.modules.stopper import Stopper
from spin_dspy.plan.agents import Agent
from spin_dspy.program_file import ProgramFile

if TYPE_CHECKING:
    from spin_dspy.program import Spin

MEMORY_VARIABLE = "SPIN_DSPY_MEMORY"

logger = logging.getLogger(__name__)
Module = TypeVar("Module", bound=Prompted)


def snapshot(spin: "Spin") -> ProgramFile:
    drafter, stopper = spin.drafter, spin.stopper
    planner = drafter.planner.state()
    return ProgramFile(
        origin=spin.origin,
        # Where the shadow log goes is a matter of the machine.
        settings=spin.settings.model_copy(update={"shadow_log": Settings().shadow_log}),
        agents={agent.name: agent.description for agent in spin.agents},
        planner=None if planner == starter_planner().state() else planner,
        repair=drafter.repair.state(),
        simulator=stopper.simulator.state(),
        critic=stopper.critic.state(),
        paper_critic=stopper.critic.paper,
        logprobs=stopper.critic.logprobs,
        rule=stopper.rule,
        gate=stopper.gate,
        output_gate=stopper.output_gate,
        memory=stopper.memory.steps if isinstance(stopper.memory, EmbeddedMemory) else [],
    )


def restore(spin: "Spin", saved: ProgramFile, memory_url: str | None = None) -> None:
    # New parts, since copies made by `with_settings` share the old ones.
    drafter, stopper = spin.drafter, spin.stopper = Drafter(), Stopper()
    spin.origin, spin.settings = saved.origin, saved.settings
    spin.agents = [Agent(name, description) for name, description in saved.agents.items()]
    drafter.planner = _restored(Planner(), saved.planner) if saved.planner else starter_planner()
    drafter.repair = _restored(Repair(), saved.repair)
    stopper.simulator = _restored(Simulator(), saved.simulator)
    stopper.critic = _restored(Critic(saved.paper_critic, saved.logprobs), saved.critic)
    stopper.rule, stopper.gate, stopper.output_gate = saved.rule, saved.gate, saved.output_gate
    stopper.memory = _memory(saved, memory_url or os.environ.get(MEMORY_VARIABLE))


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
