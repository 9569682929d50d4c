"""Serve one of the example plant's agents over MCP."""

import argparse
from typing import Any

import anyio
import uvicorn
from mcp import types
from mcp.server import Server
from mcp.server.stdio import stdio_server

from spin_dspy.data.plant.agents import AGENT_BY_KEY
from spin_dspy.data.plant.assets import PlantError
from spin_dspy.data.plant.toolbox import Tool, plant_tools

LOOPBACK = "127.0.0.1"


def build_server(key: str) -> Server[Any]:
    agent = AGENT_BY_KEY[key]
    tools = plant_tools()[agent.name]

    async def list_tools(_context: object, _params: object) -> types.ListToolsResult:
        return types.ListToolsResult(tools=[_described(tool) for tool in tools.values()])

    async def call_tool(
        _context: object, call: types.CallToolRequestParams
    ) -> types.CallToolResult:
        try:
            if call.name not in tools:
                raise PlantError(f"There is no such tool. The tools are {', '.join(tools)}.")
            text, failed = tools[call.name].call(call.arguments or {}), False
        except PlantError as error:
            text, failed = error.as_json(), True
        content = types.TextContent(type="text", text=text)
        return types.CallToolResult(content=[content], is_error=failed)

    return Server(
        agent.name, instructions=agent.description, on_list_tools=list_tools, on_call_tool=call_tool
    )


def _described(tool: Tool) -> types.Tool:
    hints = types.ToolAnnotations(
        read_only_hint=tool.read_only, destructive_hint=False, open_world_hint=False
    )
    return types.Tool(
        name=tool.name, description=tool.description, input_schema=tool.schema, annotations=hints
    )


async def _serve_stdio(server: Server[Any]) -> None:
    async with stdio_server() as (reader, writer):
        await server.run(reader, writer, server.create_initialization_options())


def main() -> None:
    parser = argparse.ArgumentParser("python -m spin_dspy.data.plant.server", description=__doc__)
    parser.add_argument("key", type=str.lower, choices=AGENT_BY_KEY, help="the agent to serve")
    parser.add_argument(
        "--http", type=int, metavar="PORT", help=f"serve http://{LOOPBACK}:PORT/mcp, not stdio"
    )
    arguments = parser.parse_args()
    if arguments.http is not None and not 0 < arguments.http < 2**16:
        parser.error("the port must be from 1 to 65535")
    server = build_server(arguments.key)
    if arguments.http is None:
        anyio.run(_serve_stdio, server)
    else:
        app = server.streamable_http_app(host=LOOPBACK)
        uvicorn.run(app, host=LOOPBACK, port=arguments.http, log_level="warning")


if __name__ == "__main__":
    main()
