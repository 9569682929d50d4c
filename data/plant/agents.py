"""The example plant's agents. They bear AssetOpsBench's names, so the default agents fit."""

from spin_dspy.plan.agents import ASSETOPSBENCH_AGENTS, Agent

SENSORS, ANALYTICS, FAILURES, ORDERS = (agent.name for agent in ASSETOPSBENCH_AGENTS)

PLANT_AGENTS = (
    Agent(SENSORS, "Lists assets and sensors, and gives latest, mean, lowest or highest readings."),
    Agent(ANALYTICS, "Forecasts a sensor, detects anomalies, and measures trends and correlation."),
    Agent(FAILURES, "Knows failure modes, the sensors that reveal them, and their remedies."),
    Agent(ORDERS, "Lists, looks up, totals and opens work orders.", side_effects=True),
)

# The short names that select a server on the command line.
AGENT_BY_KEY = dict(zip(("sensors", "analytics", "failures", "orders"), PLANT_AGENTS, strict=True))
