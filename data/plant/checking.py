"""Is an answer right? It must state every fact asked for, and not hide them among guesses."""

import re
from collections.abc import Iterable
from dataclasses import dataclass

from spin_dspy.data.plant.assets import ASSETS, FAILURE_MODES, GROUPS, UNITS
from spin_dspy.data.plant.readings import HORIZONS, PERIODS

# An answer may give a figure some context, but not list the candidates.
SPARE_NUMBERS = 2

_NAME_SETS = tuple(
    {name.lower() for name in names}
    for names in (
        ASSETS,
        FAILURE_MODES,
        UNITS,
        [group for group in GROUPS if not group.islower()],
        ["rising", "falling", "steady"],
        ["low priority", "normal priority", "high priority"],
    )
)
_TIMES = (*PERIODS, *HORIZONS)
_NUMERALS = ("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine")
# Citations of steps, and dates.
_NOT_FIGURES = re.compile(r"\[[^\]]{0,12}\]|(?:#s|steps? )\d+(?:(?:, | and )\d+)*|\d{4}-\d\d-\d\d")
_ORDER = re.compile(r"(?:wo-?|work order #?)(\d+)")
_NUMBER = re.compile(r"(?<![\w.])(-?\d+(?:\.\d+)?)(?=( ?[^\d.,;]{0,24}))")


@dataclass(frozen=True)
class Figure:
    """A number, right to two decimals. With `unit`, any words just after it must hold that text."""

    value: float
    unit: str = ""

    def is_stated(self, number: str, following: str) -> bool:
        named = self.unit in following or not any(map(str.isalpha, following))
        return named and abs(float(number) - self.value) < 0.00501


@dataclass(frozen=True)
class Question:
    """A query with its known answer."""

    query: str
    facts: tuple[Figure | str, ...]

    def is_right(self, answer: str | None) -> bool:
        text = _normal(answer or "")
        names = {_normal(fact) for fact in self.facts if isinstance(fact, str)}
        figures = [fact for fact in self.facts if isinstance(fact, Figure)]
        numbers = _NUMBER.findall(_ORDER.sub("", text))
        return (
            _named(names, text) == names
            and all(any(figure.is_stated(*number) for number in numbers) for figure in figures)
            and len({number for number, _ in numbers}) <= len(figures) + SPARE_NUMBERS
            and not self._rivals(names, text)
            and not self._is_about_another(ASSETS, [*ASSETS, *FAILURE_MODES], text)
            and not self._is_about_another(_TIMES, _TIMES, text)
        )

    def _is_about_another(self, sort: Iterable[str], subjects: Iterable[str], text: str) -> bool:
        """Whether the text names some asset, say, and none of the query's own subjects."""
        asked = _named(subjects, _normal(self.query))
        return bool(asked and _named(sort, text) and not _named(asked, text))

    def _rivals(self, names: set[str], text: str) -> set[str]:
        """Names of the same sort as a fact, such as another asset, which make it a guess."""
        given = _normal(self.query)
        orders = {f"wo-{number}" for number in _ORDER.findall(text)}
        candidates = {name for sort in (*_NAME_SETS, orders) if sort & names for name in sort}
        return _named(candidates, text) - names - _named(candidates, given)


def _normal(text: str) -> str:
    text = _NOT_FIGURES.sub(" ", " ".join(text.lower().split()))
    text = re.sub(r"(?<=\d),(?=\d{3})", "", _ORDER.sub(r"wo-\1", text))
    for value, numeral in enumerate(_NUMERALS):
        text = re.sub(rf"\b{numeral}\b", str(value), text)
    return text


def _named(names: Iterable[str], text: str) -> set[str]:
    return {name for name in names if re.search(rf"\b{re.escape(name.lower())}\b", text)}
