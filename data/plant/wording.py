"""The words that the tools take, each closed set an enum, and pieces of what they return."""

from collections.abc import Iterable
from typing import Annotated

from pydantic import GetPydanticSchema, WithJsonSchema
from pydantic_core import core_schema

from spin_dspy.data.plant.assets import ASSETS, FAILURE_MODES, GROUPS, UNITS, PlantError
from spin_dspy.data.plant.readings import HORIZONS, PERIODS


def _loose(text: str) -> str:
    return " ".join(text.replace("_", " ").casefold().split()).removeprefix("the ")


def one_of(options: Iterable[str]) -> GetPydanticSchema:
    """Accept any of the options, whatever its letter case, and pass on its exact spelling."""
    spellings = {_loose(option): option for option in options}

    def spelling(text: str) -> str:
        if _loose(text) not in spellings:
            raise PlantError(f"{text[:60]!r} is not one of: {', '.join(spellings.values())}.")
        return spellings[_loose(text)]

    schema = core_schema.no_info_after_validator_function(spelling, core_schema.str_schema())
    enum = WithJsonSchema({"type": "string", "enum": list(spellings.values())})
    return GetPydanticSchema(lambda _type, _handler: schema, enum.__get_pydantic_json_schema__)


AssetName = Annotated[str, one_of(ASSETS)]
AssetOrAll = Annotated[str, one_of([*ASSETS, "all"])]
Group = Annotated[str, one_of(GROUPS)]
Sensor = Annotated[str, one_of(UNITS)]
Period = Annotated[str, one_of(PERIODS)]
Horizon = Annotated[str, one_of(HORIZONS)]
Failure = Annotated[str, one_of(FAILURE_MODES)]
Statistic = Annotated[str, one_of(["average", "highest", "lowest"])]
Extreme = Annotated[str, one_of(["highest", "lowest"])]
OrderStatus = Annotated[str, one_of(["open", "closed", "any"])]
Priority = Annotated[str, one_of(["low", "normal", "high"])]


def listed(items: Iterable[str]) -> str:
    *rest, last = items
    return f"{', '.join(rest)} and {last}" if rest else last


def measured(value: float, sensor: str) -> str:
    return f"{value:.2f} {UNITS[sensor]}"


def counted(count: int, one: str, many: str = "") -> str:
    return f"{count or 'no'} {one if count == 1 else many or one + 's'}"
