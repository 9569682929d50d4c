"""Reading `--agents`: one name a line, or a JSON list of names or of objects."""

import json
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from spin_dspy.errors import InputError, first_fault
from spin_dspy.files import MEGABYTE, read_text
from spin_dspy.plan.agents import Agent


class _Listed(BaseModel):
    model_config = ConfigDict(extra="forbid", str_strip_whitespace=True)

    name: str = Field(min_length=1)
    description: str = ""
    side_effects: bool = False
    tools: dict[str, dict[str, Any]] = {}


def read_agents(path: Path) -> list[Agent]:
    """The agents in a file. An object may give `description`, `side_effects` and `tools`."""
    text = read_text(path, 10 * MEGABYTE)
    # JSON under a comment or in a fence must be refused as JSON, not read as odd names.
    if any(line.lstrip().startswith(("[", "{")) for line in text.splitlines()):
        agents = _from_json(text, path)
    else:
        # A spreadsheet puts quotes around a name that holds a comma.
        agents = [Agent(line.strip().strip('"')) for line in text.splitlines()]
    by_name = {agent.name: agent for agent in agents if agent.name}
    if not by_name:
        raise InputError(f"{path}: lists no agents; give one name a line, or a JSON list")
    return list(by_name.values())


def _from_json(text: str, path: Path) -> list[Agent]:
    try:
        entries = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path}: not valid JSON: {error}") from error
    if not isinstance(entries, list):
        raise InputError(f"{path}: JSON must be a list of names, or of objects with a name")
    agents = []
    for position, entry in enumerate(entries, 1):
        try:
            listed = _Listed.model_validate(entry if isinstance(entry, dict) else {"name": entry})
        except ValidationError as error:
            raise InputError(f"{path}: agent {position}: {first_fault(error)}") from error
        agents.append(Agent(**dict(listed)))
    return agents
