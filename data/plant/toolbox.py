"""Each agent's tools with their schemas, callable in process. The MCP server wraps these."""

import inspect
from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any

from pydantic import TypeAdapter, ValidationError

from spin_dspy.data.plant.agents import ANALYTICS, FAILURES, ORDERS, SENSORS
from spin_dspy.data.plant.assets import PlantError
from spin_dspy.data.plant.orders import OrderBook
from spin_dspy.data.plant.tools import ANALYTICS_TOOLS, FAILURE_TOOLS, SENSOR_TOOLS


class Tool:
    """A typed function, described by its docstring and checked against its annotations."""

    def __init__(self, function: Callable[..., str], read_only: bool = True) -> None:
        self.name = function.__name__
        self.description = inspect.getdoc(function)
        self.read_only = read_only
        self._function: Any = function  # TypeAdapter takes functions, though typed for types

    @cached_property
    def _checked(self) -> TypeAdapter[str]:
        return TypeAdapter(self._function)

    @cached_property
    def schema(self) -> dict[str, Any]:
        schema = self._checked.json_schema()
        for argument in schema["properties"].values():
            del argument["title"]  # it repeats the name, and a small model pays for every token
        return schema

    def call(self, arguments: Mapping[str, Any]) -> str:
        """Return the tool's sentence, or raise `PlantError`."""
        try:
            return self._checked.validate_python(dict(arguments))
        except ValidationError as error:
            faults = (f"{fault['loc'][0]}: {fault['msg']}" for fault in error.errors())
            raise PlantError(f"Bad arguments for {self.name}. {'; '.join(faults)}.") from error


def plant_tools() -> dict[str, dict[str, Tool]]:
    """Return a fresh plant: the tools by agent and name, with only the seeded work orders."""
    book = OrderBook()
    tools = {
        SENSORS: [Tool(function) for function in SENSOR_TOOLS],
        ANALYTICS: [Tool(function) for function in ANALYTICS_TOOLS],
        FAILURES: [Tool(function) for function in FAILURE_TOOLS],
        ORDERS: [
            Tool(book.list_work_orders),
            Tool(book.get_work_order),
            Tool(book.maintenance_totals),
            Tool(book.open_work_order, read_only=False),
        ],
    }
    return {agent: {tool.name: tool for tool in listed} for agent, listed in tools.items()}
