"""How an MCP client starts the example plant."""

import sys
from typing import Any

from spin_dspy.data.plant.agents import AGENT_BY_KEY


def mcp_config() -> dict[str, Any]:
    """Return the usual `mcpServers` object: one stdio server for each agent, under its name."""
    return {
        "mcpServers": {
            agent.name: {
                "command": sys.executable,
                "args": ["-m", "spin_dspy.data.plant.server", key],
            }
            for key, agent in AGENT_BY_KEY.items()
        }
    }
