"""Pieces of the sentences that the tools return."""

from collections.abc import Iterable

from spin_dspy.data.plant.assets import UNITS


def listed(items: Iterable[str]) -> str:
    *rest, last = items
    return f"{', '.join(rest)} and {last}" if rest else last


def measured(value: float, sensor: str) -> str:
    return f"{value:.2f} {UNITS[sensor]}"


def counted(count: int, one: str, many: str = "") -> str:
    return f"{count or 'no'} {one if count == 1 else many or one + 's'}"
