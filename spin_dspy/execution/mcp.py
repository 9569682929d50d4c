"""MCP servers as agents. Each has one session at a time, and a new one when that is lost."""

import asyncio
import json
import logging
import signal
import threading
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from concurrent.futures import Future, wait
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

from spin_dspy.clipping import clip_with_note
from spin_dspy.data.tool_errors import hidden_error
from spin_dspy.errors import InputError, SpinError
from spin_dspy.execution.attempt import BackgroundLoop
from spin_dspy.execution.mcp_config import Server, read_servers
from spin_dspy.execution.mcp_session import Json, Lost, NotDelivered, Session, cause_of
from spin_dspy.execution.records import as_text
from spin_dspy.execution.tools import tool_agent
from spin_dspy.lm.tool import Tool
from spin_dspy.plan.agents import Agent

logger = logging.getLogger(__name__)

MAX_OUTPUT = 1_000_000  # characters kept of a result
CLOSE_SECONDS = 15  # enough to kill a server that ignores its signals
TRIES = 2  # that do not arrive, and as many that get no reply
DYING_SECONDS = 0.5  # for which a dying server may still accept the next call, only to lose it
RECONNECT_PAUSES = (0.5, 1, 2, 4, 8)  # seconds, while a remote server comes back
_STOPPED = "the server was stopped when its `with` block ended"


@contextmanager
def mcp_agents(
    config: str | Path | Mapping[str, Any],
    *,
    only: Collection[str] = (),
    connect_timeout: float = 60,
) -> Iterator[list[Agent]]:
    """Connect to MCP servers, and give an agent for each that has tools.

    However the block is left, the servers that were started are stopped, with their children.
    On the main thread, SIGTERM and SIGHUP raise `SystemExit` for that, unless you handle them.

    Args:
        config: The path of an `mcpServers` file, or its content.
        only: The names of the servers to start, if not all.
        connect_timeout: Seconds that a server may take to start.
    """
    servers = read_servers(config, only)
    loop = BackgroundLoop()
    connections = [_Connection(*named, loop, connect_timeout) for named in servers.items()]
    with _exiting_on_signals():
        try:
            for connection in connections:
                loop.submit(connection.start())
            found = [loop.submit(connection.agent()).result() for connection in connections]
            if not any(found):
                raise InputError(f"no MCP server has any tools: {', '.join(servers)}")
            yield [agent for agent in found if agent]
        finally:
            _wait_through_interrupts([loop.submit(each.close()) for each in connections])
            loop.close()


@contextmanager
def _exiting_on_signals() -> Iterator[None]:
    """Left alone, these signals end Python with no clean-up, and never reach the servers."""

    def leave(number: int, _frame: object) -> None:
        raise SystemExit(128 + number)

    on_main_thread = threading.current_thread() is threading.main_thread()
    numbers = [number for number in signal.Signals if number.name in ("SIGHUP", "SIGTERM")]
    unhandled = [n for n in numbers if on_main_thread and signal.getsignal(n) == signal.SIG_DFL]
    for number in unhandled:
        signal.signal(number, leave)
    try:
        yield
    finally:
        for number in unhandled:
            if signal.getsignal(number) is leave:
                signal.signal(number, signal.SIG_DFL)


def _wait_through_interrupts(closing: list[Future[None]]) -> None:
    """A second Ctrl-C or signal must not cut the shutdown short: it would leave servers running."""
    try:
        wait(closing, CLOSE_SECONDS)
    except (KeyboardInterrupt, SystemExit):
        _wait_through_interrupts(closing)
        raise


class _Connection:
    """A server for the length of the block. Its coroutines run on `loop`."""

    def __init__(self, name: str, server: Server, loop: BackgroundLoop, timeout: float) -> None:
        self._name = name
        self._server = server
        self._loop = loop
        self._timeout = timeout
        self._sessions: list[Session] = []  # the last is the current one
        self._renewing = asyncio.Lock()
        self._closed = False

    async def start(self) -> None:
        self._sessions = [session for session in self._sessions if not session.held.done()]
        self._sessions.append(Session(self._server))

    async def close(self) -> None:
        self._closed = True
        for session in self._sessions:
            session.close()
        await asyncio.gather(*(session.held for session in self._sessions))

    async def agent(self) -> Agent | None:
        session = self._sessions[-1]
        try:
            async with asyncio.timeout(self._timeout):
                await session.opened()
        except Exception as error:
            raise InputError(
                f"MCP server {self._name!r} cannot be used: {self._cause(error)}"
            ) from None
        for fault in session.odd_tools:
            logger.warning("MCP server %r: a tool is left out: %s", self._name, fault)
        tools = [
            self._tool(tool) for name, tool in session.tools.items() if self._server.offers(name)
        ]
        if not tools:
            logger.warning("MCP server %r is left out: it has no tools", self._name)
            return None
        return tool_agent(self._name, self._server.description or session.instructions, tools)

    def _tool(self, listed: Json) -> Tool:
        name, acts = listed["name"], _declared_to_act(listed.get("annotations", {}))
        call = partial(self._call, name, acts)
        return Tool(name, listed.get("description", ""), listed["inputSchema"], call, acts)

    def _cause(self, error: Exception) -> str:
        if isinstance(error, TimeoutError):
            return f"no reply within {self._timeout:g} s"
        return self._server.redact(cause_of(error))

    async def _call(self, tool: str, acts: bool | None, args: Json) -> str:
        if self._closed:
            raise SpinError(_STOPPED)
        try:
            sent = self._loop.submit(self._send(tool, acts is False, args))
            result = await asyncio.wrap_future(sent)
        except Exception as error:
            raise SpinError(self._cause(error)) from None
        parts = _parts_of(result)
        text = "\n".join(filter(None, parts))
        stated = next(filter(None, (hidden_error(part, bool(acts)) for part in parts)), None)
        if stated or result.get("isError"):
            raise SpinError(self._server.redact(stated or text or "the tool failed"))
        return clip_with_note(self._server.hide_secrets(text), MAX_OUTPUT)

    async def _send(self, tool: str, read_only: bool, args: Json) -> Json:
        """A call is sent again only if it cannot have arrived, or if its tool changes nothing."""
        failures: Counter[type] = Counter()
        while TRIES not in failures.values():
            session = await self._live_session()
            try:
                return await session.call_tool(tool, args)
            except Lost as error:
                failures[type(error)] += 1
                lost = f"the connection to the server was lost ({error})"
                if isinstance(error, NotDelivered):
                    continue
                await asyncio.sleep(DYING_SECONDS)
                if not read_only:
                    raise SpinError(
                        f"{lost}; {tool} may have had its effect, so it was not called again"
                    ) from None
        raise SpinError(lost)

    async def _live_session(self) -> Session:
        pauses = [] if self._server.command else list(RECONNECT_PAUSES)
        async with self._renewing:
            if self._sessions[-1].is_over and not self._closed:
                logger.warning(
                    "MCP server %r was lost, with what it kept in memory; connecting again",
                    self._name,
                )
            while True:
                if self._server.command and self._sessions[-1].is_over:
                    # The old process must first let go of its port and its files.
                    await asyncio.wait([self._sessions[-1].held])
                if self._closed:
                    raise SpinError(_STOPPED)
                if self._sessions[-1].is_over:
                    await self.start()
                try:
                    await asyncio.wait_for(self._sessions[-1].opened(), self._timeout)
                    return self._sessions[-1]
                except (Lost, TimeoutError) as error:
                    self._sessions[-1].close()
                    if not pauses or isinstance(error, TimeoutError):
                        cause = self._cause(error)
                        raise SpinError(f"the server was lost and is not back: {cause}") from None
                await asyncio.sleep(pauses.pop(0))


def _declared_to_act(annotations: Json) -> bool | None:
    if "readOnlyHint" in annotations:
        return not annotations["readOnlyHint"]
    return True if annotations.get("destructiveHint") else None


def _parts_of(result: Json) -> list[str]:
    """A result's blocks as one text, and its structured content unless that says the same."""
    blocks = [_text_of(block) for block in result.get("content", [])]
    text = "\n".join(blocks)
    if (structured := result.get("structuredContent")) is None:
        return [text]
    # Python's SDK wraps any value but an object, and writes a list as a block for each item.
    wrapped = isinstance(structured, dict) and list(structured) == ["result"]
    value = structured["result"] if wrapped else structured
    if _says(text, value) or _says(text, structured):
        return [text]
    if isinstance(value, list) and len(value) == len(blocks) and all(map(_says, blocks, value)):
        return [text if value and all(isinstance(item, str) for item in value) else as_text(value)]
    return [text, as_text(structured)]


def _says(text: str, value: Any) -> bool:
    with suppress(ValueError, RecursionError):
        return text == value or json.loads(text) == value
    return False


def _text_of(block: Json) -> str:
    holder = block.get("resource", block)
    if "text" in holder:
        return holder["text"]
    details = [holder[key] for key in ("uri", "name", "description") if holder.get(key)]
    return " ".join([f"[{block['type']}]", *details])
