"""MCP-Bench's task files, and the arms that they run in."""

import logging
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from spin_dspy.errors import InputError, first_fault
from spin_dspy.files import MEGABYTE, read_text

MAX_BYTES = 50 * MEGABYTE

# The settings that make each arm.
ARMS: dict[str, dict[str, Any]] = {
    "spin": {},
    "off": {"criticise": False, "repairs": 0},
    "no-simulator": {"simulate": False},
    "no-critic": {"criticise": False},
}

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class BenchTask:
    """The agent gets `query`, the fuzzy description. Only the judge sees `description`."""

    id: str
    query: str
    description: str
    servers: tuple[str, ...]


class _Task(BaseModel):
    model_config = ConfigDict(coerce_numbers_to_str=True, str_strip_whitespace=True)

    task_id: str
    task_description: str = ""
    fuzzy_description: str = Field(min_length=1)


class _Group(BaseModel):
    server_name: str = ""
    servers: list[str] | None = None
    tasks: list[_Task]


class _File(BaseModel):
    server_tasks: list[_Group]


def read_tasks(path: Path, available: Collection[str]) -> list[BenchTask]:
    """The tasks whose servers are all available. The others are left out, with a warning."""
    try:
        groups = _File.model_validate_json(read_text(path, MAX_BYTES)).server_tasks
    except ValidationError as error:
        cause = first_fault(error, 'expected {"server_tasks": [...]}')
        raise InputError(f"{path}: not an MCP-Bench task file: {cause}") from error
    spellings = {name.casefold(): name for name in available}
    tasks = []
    for group in groups:
        names = [name.strip() for name in group.servers or group.server_name.split("+")]
        if missing := [name for name in names if name.casefold() not in spellings]:
            count = len(group.tasks)
            logger.warning("%s: %d task(s) left out: no server %r", path, count, missing[0])
            continue
        servers = tuple(spellings[name.casefold()] for name in names)
        tasks += [
            BenchTask(task.task_id, task.fuzzy_description, task.task_description, servers)
            for task in group.tasks
        ]
    if not tasks:
        raise InputError(f"{path}: no task can run on the servers {', '.join(available)}")
    return tasks
