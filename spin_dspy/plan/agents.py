"""The agents that a plan may name."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

from spin_dspy.errors import InputError


@dataclass(frozen=True)
class Agent:
    """An agent. `call(step, inputs)`, sync or async, gets its dependencies' outputs by number.

    An agent with `side_effects` is never retried or started on speculation. `tools` maps each
    tool's name to the JSON Schema of its arguments.
    """

    name: str
    description: str = ""
    call: Callable[..., Any] | None = None
    _: KW_ONLY
    side_effects: bool = False
    tools: Mapping[str, Mapping[str, Any]] = field(default_factory=dict, hash=False)


Agents = Iterable[str | Agent]

ASSETOPSBENCH_AGENTS = (
    Agent("IoT Data Download", "Lists sites, assets and sensors, and fetches readings."),
    Agent("Time Series Analytics and Forecasting", "Forecasts readings and detects anomalies."),
    Agent(
        "Failure Mode and Sensor Relevancy Expert for Industrial Asset",
        "Knows failure modes, and which sensors reveal them.",
    ),
    Agent("WorkOrder Agent", "Finds, analyses and opens work orders."),
)


def as_agents(agents: Agents | None) -> list[Agent]:
    """Turn names and DSPy's tools into agents. `None` stands for AssetOpsBench's four."""
    if agents is None:
        return list(ASSETOPSBENCH_AGENTS)
    if isinstance(agents, str):
        raise InputError(f"agents must be a list of names or of Agent, not the text {agents!r}")
    listed = [_as_agent(agent) for agent in agents]
    if not listed or not all(isinstance(agent, Agent) for agent in listed):
        raise InputError("agents must be a list of one or more names, Agent objects or DSPy tools")
    return listed


def _as_agent(given: Any) -> Any:
    if hasattr(given, "as_function_tool"):  # a dspy.Tool, which may have side effects
        tool = given.as_function_tool()
        schemas = {tool.name: tool.parameters}
        return Agent(tool.name, tool.description or "", given, side_effects=True, tools=schemas)
    return Agent(given) if isinstance(given, str) else given
