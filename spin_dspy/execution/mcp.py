"""MCP servers as agents, with one connection to each for as long as they are in use."""

import asyncio
import tempfile
from collections.abc import Collection, Iterator, Mapping
from concurrent.futures import Future, wait
from contextlib import AsyncExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, TextIO, cast

import anyio
import httpx2
from mcp import Client, MCPError, StdioServerParameters, stdio_client, types
from mcp.client.streamable_http import streamable_http_client

from spin_dspy.data.tool_errors import hidden_error
from spin_dspy.errors import InputError, SpinError
from spin_dspy.execution.attempt import BackgroundLoop, describe
from spin_dspy.execution.mcp_config import Server, read_servers
from spin_dspy.execution.records import as_text, cut_to
from spin_dspy.execution.tools import tool_agent
from spin_dspy.files import MEGABYTE
from spin_dspy.lm.tool import Tool
from spin_dspy.plan.agents import Agent

MAX_OUTPUT = 1_000_000  # characters kept of a result
MAX_EVENT_BYTES = 200 * MEGABYTE
CLOSE_SECONDS = 15  # the SDK needs up to 7 to kill a server that ignores its signals


@contextmanager
def mcp_agents(
    config: str | Path | Mapping[str, Any],
    *,
    only: Collection[str] = (),
    connect_timeout: float = 60,
) -> Iterator[list[Agent]]:
    """Connect to the servers of an `mcpServers` file, or `only` some, and give an agent for each.

    However the block is left, the servers that were started are stopped.
    """
    servers = read_servers(config)
    if unknown := set(only) - servers.keys():
        raise InputError(f"there is no MCP server {min(unknown)!r}, only {', '.join(servers)}")
    loop = BackgroundLoop()
    connections = [
        _Connection(name, server, loop)
        for name, server in servers.items()
        if not only or name in only
    ]
    closing: Future[None] = Future()
    held = []
    try:
        for connection in connections:
            held.append(loop.submit(connection.hold(closing)))
        yield [connection.agent(connect_timeout) for connection in connections]
    finally:
        closing.set_result(None)
        _wait_through_interrupts(held)
        loop.close()


def _wait_through_interrupts(held: list[Future[None]]) -> None:
    """A second Ctrl-C must not cut the shutdown short, as that would leave servers running."""
    while True:
        with suppress(KeyboardInterrupt):
            wait(held, CLOSE_SECONDS)
            return


class _Connection:
    def __init__(self, name: str, server: Server, loop: BackgroundLoop) -> None:
        self._name = name
        self._server = server
        self._loop = loop
        self._ready: Future[tuple[Client, list[types.Tool]]] = Future()

    async def hold(self, closing: Future[None]) -> None:
        """Connect, and stay connected until `closing`. The SDK needs one task to do both."""
        loop = asyncio.get_running_loop()
        # A server's own log goes to a file, where it cannot restyle the terminal.
        with tempfile.TemporaryFile("w+", errors="replace") as log, anyio.CancelScope() as scope:
            closing.add_done_callback(lambda _: loop.call_soon_threadsafe(scope.cancel))
            try:
                async with AsyncExitStack() as stack:
                    client = await self._connect(stack, cast(TextIO, log))
                    self._ready.set_result((client, await _list_tools(client)))
                    await anyio.sleep_forever()
            except Exception as error:
                if not self._ready.done():
                    log.seek(0)
                    last_words = log.read(MEGABYTE).strip().rpartition("\n")[2]
                    said = f"; it said: {cut_to(last_words, 300)}" if last_words else ""
                    self._ready.set_exception(self._unusable(describe(error) + said))

    async def _connect(self, stack: AsyncExitStack, log: TextIO) -> Client:
        server = self._server
        if server.command:
            command = StdioServerParameters(
                command=server.command, args=server.args, env=server.env, cwd=server.cwd
            )
            return await stack.enter_async_context(Client(stdio_client(command, log)))
        # No read limit here: each step has its own.
        http = httpx2.AsyncClient(headers=server.headers, timeout=httpx2.Timeout(30, read=None))
        transport = streamable_http_client(
            server.url,
            http_client=await stack.enter_async_context(http),
            max_sse_event_size=MAX_EVENT_BYTES,
            keep_open_on_network_error=True,
        )
        return await stack.enter_async_context(Client(transport))

    def _unusable(self, cause: str) -> InputError:
        return InputError(f"MCP server {self._name!r} cannot be used: {self._server.redact(cause)}")

    def agent(self, timeout: float) -> Agent:
        try:
            client, listed = self._ready.result(timeout)
        except TimeoutError:
            raise self._unusable(f"no reply within {timeout:g} s") from None
        if not listed:
            raise self._unusable("it has no tools")
        tools = [
            Tool(
                tool.name,
                tool.description or "",
                tool.input_schema,
                partial(self._call, client, tool.name),
                read_only=bool(tool.annotations and tool.annotations.read_only_hint),
            )
            for tool in listed
        ]
        return tool_agent(self._name, self._server.description or client.instructions, tools)

    async def _call(self, client: Client, tool: str, args: dict[str, Any]) -> str:
        try:
            result = await asyncio.wrap_future(self._loop.submit(client.call_tool(tool, args)))
        except Exception as error:
            lost = isinstance(error, MCPError) and error.code == types.CONNECTION_CLOSED
            cause = "the connection to the server was lost" if lost else describe(error)
            raise SpinError(self._server.redact(cause)) from None
        text = _text_of(result)
        if failure := hidden_error(text) or (result.is_error and (text or "the tool failed")):
            raise SpinError(self._server.redact(failure))
        return cut_to(text, MAX_OUTPUT)


async def _list_tools(client: Client) -> list[types.Tool]:
    page = await client.list_tools()
    tools = list(page.tools)
    while page.next_cursor:
        page = await client.list_tools(cursor=page.next_cursor)
        tools += page.tools
    return tools


def _text_of(result: types.CallToolResult) -> str:
    parts = [_text_of_block(block) for block in result.content]
    return "\n".join(parts) if parts else as_text(result.structured_content)


def _text_of_block(block: types.ContentBlock) -> str:
    holder = block.resource if isinstance(block, types.EmbeddedResource) else block
    return getattr(holder, "text", f"[{block.type}]")
