"""Serve one of the example plant's agents over MCP."""

import argparse
from typing import Any

import anyio
import uvicorn
from mcp import types
from mcp.server import Server
from mcp.server.stdio import stdio_server
from mcp.server.streamable_http_manager import StreamableHTTPSessionManager
from mcp.server.transport_security import TransportSecuritySettings

from spin_dspy.data.plant.agents import AGENT_BY_KEY
from spin_dspy.data.plant.assets import PlantError
from spin_dspy.data.plant.toolbox import Tool, plant_tools

LOOPBACK = "127.0.0.1"


def build_server(key: str) -> Any:
    """The SDK's low-level server, whose handlers are registered differently in its two versions."""
    agent = AGENT_BY_KEY[key]
    tools = plant_tools()[agent.name]

    async def list_tools(*_: object) -> types.ListToolsResult:
        return types.ListToolsResult(tools=[_described(tool) for tool in tools.values()])

    async def call_tool(name: str, arguments: dict[str, Any] | None) -> types.CallToolResult:
        try:
            if name not in tools:
                raise PlantError(f"There is no such tool. The tools are {', '.join(tools)}.")
            text, failed = tools[name].call(arguments or {}), False
        except PlantError as error:
            text, failed = error.as_json(), True
        content = [{"type": "text", "text": text}]
        return types.CallToolResult.model_validate({"content": content, "isError": failed})

    if not hasattr(Server, "call_tool"):
        return Server(
            agent.name,
            instructions=agent.description,
            on_list_tools=list_tools,
            on_call_tool=lambda _, call: call_tool(call.name, call.arguments),
        )
    server: Any = Server(agent.name, instructions=agent.description)  # version 1
    server.list_tools()(list_tools)
    server.call_tool(validate_input=False)(call_tool)
    return server


def _described(tool: Tool) -> types.Tool:
    hints = {"readOnlyHint": tool.read_only, "destructiveHint": False, "openWorldHint": False}
    about = {"name": tool.name, "description": tool.description, "inputSchema": tool.schema}
    return types.Tool.model_validate({**about, "annotations": hints})


async def _serve_http(server: Any, port: int) -> None:
    hosts = [f"{LOOPBACK}:*", "localhost:*"]  # so that no web page can reach it by another name
    security = TransportSecuritySettings(
        allowed_hosts=hosts, allowed_origins=[f"http://{host}" for host in hosts]
    )
    sessions = StreamableHTTPSessionManager(server, security_settings=security)
    options: dict[str, Any] = {"interface": "asgi3", "lifespan": "off", "log_level": "warning"}
    config = uvicorn.Config(sessions.handle_request, LOOPBACK, port, **options)
    async with sessions.run():
        await uvicorn.Server(config).serve()


async def _serve_stdio(server: Any) -> None:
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
        anyio.run(_serve_http, server, arguments.http)


if __name__ == "__main__":
    main()
