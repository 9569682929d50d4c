"""Reading steps that another program named its own way, and checking what they depend on."""

import math
import re
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any

from spin_dspy.data.readers.found import Record, id_text

# Each key's other names. Letter case, spaces, hyphens and underscores do not count.
STEP_KEYS = {
    "number": "step stepnumber tasknumber id stepid taskid index idx stepindex",
    "task": "taskdescription description instruction",
    "agent": "agentname server executor",
    "depends_on": "dependencies dependency depends deps dep needs need requires prerequisites "
    "after blockedby dependencyids dependenttaskids upstream parents predecessors waitfor",
    "expected_output": "expected",
    "tool": "toolname",
    "args": "toolargs arguments parameters params toolinput input",
    "output": "response result observation",
    "error": "",
    "grade": "",
    "seconds": "durationseconds",
    "tokens": "",
}
_TYPES: dict[str, Any] = {
    "agent": str,
    "tool": str,
    "expected_output": str,
    "seconds": float,
    "tokens": float,
}
_REFERENCE = re.compile(r"[^\d-]{0,6}(\d{1,9})")  # as in #S2 or step_2


def _plain(key: str) -> str:
    return re.sub(r"[\s_-]", "", key.casefold())


_OURS = {_plain(name): key for key, others in STEP_KEYS.items() for name in (key, *others.split())}


def renamed(step: Record, warnings: list[str]) -> Record:
    """Spell a step's keys as ours are, and warn of each filled one that is left over."""
    ours: Record = {}
    for key, meant in _meanings(tuple(step)):
        if (value := step[key]) is None:
            continue
        if meant in ("seconds", "tokens"):
            value = _amount(value)
        fits = isinstance(value, _TYPES.get(meant, object))
        if meant and meant not in ours and fits:
            ours[meant] = value
        elif value not in ("", [], {}, ours.get(meant)):
            warnings.append(f"the steps' key `{key[:40]}` is not read")
    return ours


def _amount(logged: Any) -> Any:
    """A number, also where it is stored as text. Infinity and NaN would spoil every sum."""
    try:
        return float(logged) if math.isfinite(float(logged)) else str(logged)
    except (TypeError, ValueError, OverflowError):
        return logged


def our_key(key: str) -> str:
    """Our name for a step's key, or "" if it has none."""
    return _OURS.get(_plain(key), "")


@lru_cache(maxsize=256)
def _meanings(keys: tuple[str, ...]) -> list[tuple[str, str]]:
    """Each key with our name for it. Our own spellings come first, so that they win."""
    pairs = [(key, our_key(key)) for key in keys]
    return sorted(pairs, key=lambda pair: pair[0] != pair[1])


def references(logged: Any) -> list[str]:
    """The steps that a dependency names: a list, one id, or text such as "#S1, #S2"."""
    if isinstance(logged, str):
        logged = re.findall(r"(?i)(?:step |task )?[^\s,;\[\]'\"]+", logged)
    listed = logged if isinstance(logged, list) else [logged]
    names = (id_text(name) or str(name) for name in listed)
    return [name for name in names if name.casefold() not in ("", "none", "null", "-")]


def dependencies(
    number: int, named: Sequence[str], positions: Mapping[str, int], warnings: list[str]
) -> list[int]:
    """Find the position of each step named, and warn of those that cannot be a dependency."""
    found = []
    for name in named:
        spelled = _REFERENCE.fullmatch(name)
        position = positions.get(name) or (spelled and positions.get(spelled[1]))
        if not position or position == number:
            cause = "itself" if position else f"step {name[:40]}, which does not exist"
            warnings.append(f"step {number} depends on {cause}; that dependency is dropped")
            continue
        if position > number:
            warnings.append(f"step {number} depends on step {name[:40]}, which comes after it")
        found.append(position)
    return found
