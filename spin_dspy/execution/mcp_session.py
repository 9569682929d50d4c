"""One session with an MCP server, from start to end, on either major version of the SDK.

The versions name their fields differently, so everything leaves here as the protocol's own JSON.
"""

import asyncio
import inspect
import json
import re
import subprocess
import tempfile
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AsyncExitStack, suppress
from importlib import import_module
from typing import IO, Any, Literal
from urllib.parse import urlsplit

import anyio
import mcp
from mcp import ClientSession, StdioServerParameters, stdio_client, types
from mcp.client.sse import sse_client
from mcp.client.stdio import get_default_environment
from mcp.client.streamable_http import streamable_http_client
from pydantic import BaseModel, ConfigDict, ValidationError

from spin_dspy.clipping import clip_with_note
from spin_dspy.errors import SpinError, first_fault
from spin_dspy.execution.attempt import describe
from spin_dspy.execution.mcp_config import Server
from spin_dspy.execution.mcp_process import POLL_SECONDS, ServerProcess
from spin_dspy.files import MEGABYTE

SDK_2 = hasattr(mcp, "Client")
httpx: Any = import_module("httpx2" if SDK_2 else "httpx")  # whichever the SDK is built on

MAX_EVENT_BYTES = 200 * MEGABYTE
HTTP_SECONDS = 30  # to connect and to send. A reply has no limit here, as each step has its own.
LEAVE_SECONDS = 5  # for the SDK to close its transport
WATCH_SECONDS = 0.2
# Our own JSON-RPC codes, since servers use the SDK's -32000 for ordinary errors too.
_NOT_DELIVERED, _NO_REPLY = -31001, -31002
_CLOSED = re.compile("Connection closed$|SSE stream ended")  # what the SDK says with its -32000

Json = dict[str, Any]


class Lost(SpinError):
    """No reply can come any more. The server may have acted on the request."""


class NotDelivered(Lost):
    """The session ended, and the server cannot have acted on the request."""


class _InputSchema(BaseModel):
    model_config = ConfigDict(extra="allow")

    type: Literal["object"] = "object"
    properties: dict[str, Json | bool] | None = None
    required: list[str] | None = None


class _ListedTool(BaseModel):
    """What we use of a tool.

    The SDK gets no output schema, or it could fail a call that has already had its effect.
    """

    name: str
    description: str | None = None
    inputSchema: _InputSchema = _InputSchema()
    annotations: types.ToolAnnotations | None = None


class Session:
    """Starts to connect at once, on the running loop. It never reconnects: make another."""

    def __init__(self, server: Server) -> None:
        self.instructions = ""
        self.tools: dict[str, Json] = {}
        self.odd_tools: list[str] = []  # why each was left out
        self._server = server
        self._process = ServerProcess()
        self._client: ClientSession
        self._ready = asyncio.Event()
        self._ending = asyncio.Event()
        self._retired = False  # it takes no new request, and ends with its last reply
        self._requests = 0
        self._cause = "the connection was closed"
        self._limit = anyio.CancelScope()
        self.held = asyncio.create_task(self._hold())

    @property
    def is_over(self) -> bool:
        return self._retired or self._ending.is_set() or self._process.exited

    async def opened(self) -> None:
        with suppress(Lost):
            return await self._unless_ended(self._ready.wait())
        await asyncio.wait([self.held])  # the cause is known only then
        raise NotDelivered(self._cause)

    def close(self) -> None:
        self._ending.set()
        self._limit.deadline = min(self._limit.deadline, anyio.current_time() + LEAVE_SECONDS)

    async def call_tool(self, name: str, arguments: Json) -> Json:
        if self.is_over:
            raise NotDelivered(self._cause)
        self._requests += 1
        try:
            return _as_json(await self._unless_ended(self._client.call_tool(name, arguments)))
        except Exception as error:
            code = _code_of(error)
            if code == _NOT_DELIVERED:
                self._retired = True
                raise NotDelivered(str(error)) from None
            if isinstance(error, anyio.BrokenResourceError | anyio.ClosedResourceError):
                self._retired = True
                raise Lost(self._cause) from None
            if code == _NO_REPLY or (code == types.CONNECTION_CLOSED and _CLOSED.match(str(error))):
                raise Lost(str(error)) from None  # over HTTP the session may outlive this request
            raise
        finally:
            self._requests -= 1
            if self._retired and not self._requests:
                self.close()

    async def _unless_ended(self, work: Awaitable[Any]) -> Any:
        """Version 1 of the SDK leaves a request waiting for ever when its transport fails."""
        working, ending = asyncio.ensure_future(work), asyncio.create_task(self._ending.wait())
        try:
            await asyncio.wait([working, ending], return_when=asyncio.FIRST_COMPLETED)
            # A reply may have come just ahead of the end.
            await asyncio.wait([working], timeout=POLL_SECONDS)
            if working.done():
                return working.result()
            raise Lost(self._cause)
        finally:
            working.cancel()
            ending.cancel()

    async def _hold(self) -> None:
        """Connect, and stay connected until the end. The SDK needs one task to do both."""
        # A server's own log goes to a file, where it cannot restyle the terminal.
        with tempfile.TemporaryFile("w+", errors="replace") as log:
            try:
                with self._limit:
                    async with AsyncExitStack() as stack:
                        await self._converse(*await self._connect(stack, log))
            except Exception as error:
                self._cause = cause_of(error)
            finally:
                self._ending.set()
                await self._process.stop()
            log.seek(0)
            if last_words := log.read(MEGABYTE).strip().rpartition("\n")[2]:
                self._cause += f"; it said: {clip_with_note(self._server.redact(last_words), 300)}"

    async def _converse(self, incoming: Any, outgoing: Any, *_: object) -> None:
        sender, relayed = anyio.create_memory_object_stream[Any]()

        async def relay() -> None:
            """The SDK does not tell of a connection that ends while no request is waiting."""
            with sender, suppress(anyio.BrokenResourceError, anyio.ClosedResourceError):
                async for message in incoming:
                    if not self._ready.is_set():
                        self._drop_odd_tools(message)
                    await sender.send(message)
            self.close()

        async def watch() -> None:
            """A dead server's pipe stays open for as long as a child of it holds the other end."""
            while not self._process.exited:
                await anyio.sleep(WATCH_SECONDS)
            await anyio.sleep(WATCH_SECONDS)  # for what it wrote last
            self.close()

        async with (
            ClientSession(relayed, outgoing) as self._client,
            anyio.create_task_group() as tasks,
        ):
            for task in (relay, watch, self._greet):
                tasks.start_soon(task)
            # The SDK stops a server gently only when left in the ordinary way, not by a cancel.
            await self._ending.wait()
            self._process.note_family()
            tasks.cancel_scope.cancel()

    async def _greet(self) -> None:
        """The older handshake comes first, as `server/discover` kills servers on mcp 1.6 to 1.9."""
        client: Any = self._client
        try:
            greeting = await client.initialize()
        except Exception as error:
            if not SDK_2 or _code_of(error) in (None, _NOT_DELIVERED, _NO_REPLY):
                raise
            try:
                greeting = await client.discover()
            except Exception:
                raise error from None
        self.instructions = greeting.instructions or ""
        await self._list_tools()  # in every session, as the SDK learns each tool's headers from it
        self._ready.set()

    async def _list_tools(self) -> None:
        cursor = None
        seen: set[str | None] = set()
        while cursor not in seen:  # the last page gives None, and a faulty server a cursor again
            seen.add(cursor)
            params = None if cursor is None else types.PaginatedRequestParams(cursor=cursor)
            try:
                page = _as_json(await self._client.list_tools(params=params))
            except Exception as error:
                # Some servers have no tools. Some mean "no more" by an empty cursor.
                code = _code_of(error)
                if code == types.METHOD_NOT_FOUND or (cursor == "" and code is not None):
                    return
                raise
            self.tools |= {tool["name"]: tool for tool in page["tools"]}
            cursor = page.get("nextCursor")

    def _drop_odd_tools(self, received: Any) -> None:
        """The SDK would refuse a whole page of tools for one that breaks the protocol."""
        message = getattr(received, "message", None)
        result = getattr(getattr(message, "root", message), "result", None)
        if not isinstance(result, dict) or not isinstance(result.get("tools"), list):
            return
        usable = []
        for tool in result["tools"]:
            try:
                usable.append(_as_json(_ListedTool.model_validate(tool)))
            except ValidationError as error:
                name = tool.get("name") if isinstance(tool, dict) else tool
                self.odd_tools.append(f"{name!r:.80}: {first_fault(error, 'tool')}")
        result["tools"] = usable

    async def _connect(self, stack: AsyncExitStack, log: Any) -> tuple[Any, ...]:
        server = self._server
        env = server.env | self._process.mark
        if not server.url:
            command = StdioServerParameters(
                command=server.command,
                args=server.args,
                env=env,
                cwd=server.cwd,
                encoding_error_handler="replace",
            )
            streams = await stack.enter_async_context(stdio_client(command, log))
            self._process.find()
            return streams
        if server.command:
            await self._start_listening(env, log)
        if server.type == "sse":
            never: Any = None
            events = sse_client(
                server.url, server.headers, HTTP_SECONDS, never, **_event_limit(sse_client)
            )
            return await stack.enter_async_context(events)
        http = await stack.enter_async_context(_HttpClient(server, on_break=self.close))
        transport = streamable_http_client(
            server.url, http_client=http, **_event_limit(streamable_http_client)
        )
        return await stack.enter_async_context(transport)

    async def _start_listening(self, env: dict[str, str], log: IO[str]) -> None:
        server, address = self._server, urlsplit(self._server.url)

        async def listening() -> bool:
            with suppress(OSError):
                async with await anyio.connect_tcp(address.hostname or "", address.port or 80):
                    return True
            return False

        if await listening():
            raise SpinError(f"another program is listening on its port, {address.port}")
        process = await anyio.open_process(
            [server.command, *server.args],
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            cwd=server.cwd,
            env=get_default_environment() | env,
            start_new_session=True,
        )
        self._process.find()
        while not await listening():
            if process.returncode is not None or self._ending.is_set():
                raise SpinError(f"it ended without listening on port {address.port}")
            await anyio.sleep(POLL_SECONDS)


class _HttpClient(httpx.AsyncClient):
    """Answers each request that HTTP fails with an error that says whether it was delivered."""

    def __init__(self, server: Server, on_break: Callable[[], None]) -> None:
        timeout = httpx.Timeout(HTTP_SECONDS, read=None)
        super().__init__(headers=server.headers, timeout=timeout)
        self._on_break = on_break

    async def send(self, request: Any, **options: Any) -> Any:
        message = json.loads(request.content) if request.method == "POST" else {}
        try:
            response = await self._send_within_origin(request, options)
        except httpx.TransportError as error:
            if not {"id", "method"} <= message.keys():
                raise
            unsent = isinstance(error, httpx.ConnectError | httpx.ConnectTimeout)
            code, cause = _NOT_DELIVERED if unsent else _NO_REPLY, describe(error)
        else:
            if not {"id", "method"} <= message.keys():
                return response
            if response.is_success:
                if not SDK_2:  # version 2 resumes a broken stream, or else fails its request
                    response.stream = _Watched(response.stream, self._on_break)
                return response
            await response.aread()
            status = response.status_code
            cause = f"HTTP {status} {response.reason_phrase}"
            # 404 is the protocol's word for an expired session. Many servers say 400.
            if status in (400, 404) and "mcp-session-id" in request.headers:
                code = _NOT_DELIVERED
            elif status >= 500:
                code = _NO_REPLY
            else:
                code = types.INVALID_REQUEST
                cause += f" {clip_with_note(response.text, 1000)}"
        reply = {"jsonrpc": "2.0", "id": message["id"], "error": {"code": code, "message": cause}}
        return httpx.Response(200, json=reply, request=request)

    async def _send_within_origin(self, request: Any, options: Json) -> Any:
        """Servers redirect /mcp to /mcp/. Following one to another host would hand it our keys."""
        response = await super().send(request, **options)
        moved = response.next_request
        if moved and moved.url.netloc == request.url.netloc and moved.method == request.method:
            await response.aclose()
            return await super().send(moved, **options)
        return response


class _Watched(httpx.AsyncByteStream):
    def __init__(self, stream: Any, on_break: Callable[[], None]) -> None:
        self._stream = stream
        self._on_break = on_break

    async def __aiter__(self) -> AsyncIterator[bytes]:
        try:
            async for chunk in self._stream:
                yield chunk
        except httpx.TransportError:
            self._on_break()
            raise

    async def aclose(self) -> None:
        await self._stream.aclose()


def _event_limit(transport: Callable[..., Any]) -> Json:
    """Later SDKs refuse a large result unless they are told otherwise."""
    takes_one = "max_sse_event_size" in inspect.signature(transport).parameters
    return {"max_sse_event_size": MAX_EVENT_BYTES} if takes_one else {}


def _as_json(result: Any) -> Json:
    return result.model_dump(mode="json", by_alias=True, exclude_none=True)


def cause_of(error: BaseException) -> str:
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    return describe(error) if _code_of(error) is None else str(error)


def _code_of(error: BaseException) -> int | None:
    return getattr(getattr(error, "error", None), "code", None)
