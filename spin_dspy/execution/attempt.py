"""One call of an agent, on a thread that the run can walk away from."""

import asyncio
import contextvars
import inspect
import threading
import time
import uuid
from collections.abc import Awaitable, Iterator, Mapping
from concurrent.futures import Future
from typing import Any

from spin_dspy.clipping import clip_with_note
from spin_dspy.data.tool_errors import hidden_error
from spin_dspy.errors import SpinError
from spin_dspy.execution.actions import may_have_acted
from spin_dspy.execution.records import LiveRecord, as_text
from spin_dspy.execution.redaction import secrets_quoted_in, without_keys
from spin_dspy.execution.tools import ToolCaller
from spin_dspy.lm.waiting import in_background
from spin_dspy.plan.agents import Agent

MAX_ERROR = 2000
CLEAN_UP_SECONDS = 1.0

_KEY: contextvars.ContextVar[str | None] = contextvars.ContextVar("idempotency_key", default=None)


def idempotency_key() -> str | None:
    """Inside an agent or `confirm`: a UUID for this step of this run, the same after resuming."""
    return _KEY.get()


def step_context(run_key: str, number: int) -> contextvars.Context:
    """The caller's context variables, with the step's idempotency key."""
    context = contextvars.copy_context()
    context.run(_KEY.set, str(uuid.uuid5(uuid.NAMESPACE_OID, f"{run_key}/{number}")))
    return context


class BackgroundLoop:
    """An event loop on its own thread, as the caller's may be running, and blocked by us."""

    def __init__(self) -> None:
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._serve, daemon=True)
        self._thread.start()

    def submit(self, awaitable: Awaitable[Any]) -> Future[Any]:
        async def wait() -> Any:
            try:
                return await awaitable
            except (SystemExit, KeyboardInterrupt) as error:  # either would end the whole loop
                raise SpinError(describe(error)) from error

        return asyncio.run_coroutine_threadsafe(wait(), self._loop)

    def close(self) -> None:
        """Cancel what still runs, and give it a moment to clean up."""
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join(CLEAN_UP_SECONDS)

    def _serve(self) -> None:
        with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
            runner.get_loop().run_forever()


class Attempt:
    """Starts to call an agent for a step. `outcome` is to hold the finished record."""

    def __init__(
        self,
        record: LiveRecord,
        agent: Agent,
        query: str,
        inputs: Mapping[int, Any],
        loop: BackgroundLoop,
    ) -> None:
        self.record = record  # it gains the tool and arguments, once they are picked
        self.started = time.monotonic()
        self._loop = loop
        self._abandoned = False
        self._awaited: Future[Any] | None = None
        self.outcome = in_background(lambda: self._run(agent, query, inputs))

    def abandon(self) -> None:
        """Cancel an async agent. A sync one cannot be stopped, so its result is ignored."""
        self._abandoned = True
        if self._awaited is not None:
            self._awaited.cancel()

    def ending(self, output: Any, error: str | None) -> LiveRecord:
        record = self.record.changed(seconds=time.monotonic() - self.started)
        if error is None:
            return record.changed(state="done", output=output)
        quoted = secrets_quoted_in(error)
        error = clip_with_note(without_keys(error, quoted), MAX_ERROR)
        return record.changed(state="failed", output=without_keys(output, quoted), error=error)

    def _run(self, agent: Agent, query: str, inputs: Mapping[int, Any]) -> LiveRecord:
        try:
            output = self._call(agent.call, query, inputs)
            if isinstance(output, BaseException):
                raise output
            if isinstance(output, Iterator):  # its first reader would leave it empty
                output = list(output)
            acts = self.record.acts
            if acts is None:
                acts = may_have_acted(self.record, agent)
            # A finished process or an HTTP response holds its status in an attribute.
            attributes = getattr(output, "__dict__", None)
            reported = hidden_error(as_text(output), acts) or hidden_error(attributes, acts)
            return self.ending(output, reported)
        except BaseException as error:  # an agent's sys.exit() must fail its step too
            return self.ending(None, describe(error))

    def _call(self, call: Any, query: str, inputs: Mapping[int, Any]) -> Any:
        step = self.record.step
        if isinstance(call, ToolCaller):
            step = call.choose(query, step, inputs)
            self.record = self.record.changed(tool=step.tool, args=step.args)
        if self._abandoned:
            return None  # the choice outlasted the time limit, so the tool must not act now
        output = call(step, inputs)
        if not inspect.isawaitable(output):
            return output
        self._awaited = self._loop.submit(output)
        if self._abandoned:
            self._awaited.cancel()
        return self._awaited.result()


def describe(error: BaseException) -> str:
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    if isinstance(error, SpinError):
        return str(error)
    return f"{type(error).__name__}: {error}".removesuffix(": ")
