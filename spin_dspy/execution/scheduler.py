"""Runs steps as a DAG. Every decision and callback happens on the caller's thread."""

import heapq
import queue
import threading
import time
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from graphlib import TopologicalSorter
from typing import Any

from spin_dspy.errors import InputError
from spin_dspy.execution.attempt import Attempt, BackgroundLoop, may_have_acted, step_context
from spin_dspy.execution.records import ENDED, NOT_RESTORED, TIMED_OUT, LiveRecord, Unrestored
from spin_dspy.plan.agents import Agent

OnStep = Callable[[LiveRecord], None]
StopAfter = Callable[[int], bool]


@dataclass(frozen=True)
class Limits:
    """Steps at a time, seconds for one try of a step, and further tries after a failure."""

    concurrency: int = 8
    timeout: float | None = 300.0
    retries: int = 0

    def __post_init__(self) -> None:
        if self.concurrency < 1:
            raise InputError(f"concurrency must be 1 or more, not {self.concurrency}")
        if self.timeout is not None and not self.timeout > 0:
            raise InputError(f"a step's time limit must be above 0 seconds, not {self.timeout}")
        if self.retries < 0:
            raise InputError(f"retries must be 0 or more, not {self.retries}")


class Scheduler:
    """Holds a run's records, and executes those that it is asked to. Use it in a `with` block."""

    def __init__(
        self,
        query: str,
        records: Iterable[LiveRecord],
        agents: Mapping[str, Agent],
        limits: Limits,
        listeners: Iterable[OnStep | None] = (),
        run_key: str = "",
    ) -> None:
        self._query = query
        self._run_key = run_key
        self.records = {record.number: record for record in records}
        self.agents = agents
        self._limits = limits
        self._listeners = [listener for listener in listeners if listener is not None]
        self._loop = BackgroundLoop()
        self._running: dict[int, Attempt] = {}  # oldest first
        self._ended: queue.SimpleQueue[Attempt] = queue.SimpleQueue()

    def __enter__(self) -> "Scheduler":
        return self

    def __exit__(self, *_: object) -> None:
        for attempt in self._running.values():
            attempt.abandon()
        self._loop.close()

    def update(self, record: LiveRecord) -> None:
        self.records[record.number] = record
        for listener in self._listeners:
            listener(record)

    def skip(self, number: int, reason: str) -> None:
        self.update(self.records[number].changed(state="skipped", error=reason))

    def run(
        self,
        numbers: Iterable[int],
        stop_after: StopAfter | None = None,
        protected: frozenset[int] = frozenset(),
    ) -> None:
        """Execute those of the steps that are still planned, lowest number first.

        `stop_after(k)` is asked when the steps up to k have ended and a stop could spare another.
        After a stop, running steps finish, `protected` ones still run, and the rest stay planned.
        """
        order = sorted(numbers)
        planned = {number for number in order if self.records[number].state == "planned"}
        graph = TopologicalSorter({n: planned & set(self.records[n].depends_on) for n in planned})
        graph.prepare()
        ready: list[int] = []  # a heap
        held: set[int] = set()  # side effects that a stop could still make needless
        ended, stopped = 0, False  # `ended` counts the steps of `order` from the first
        while True:
            before = ended
            while ended < len(order) and self.records[order[ended]].state in ENDED:
                ended += 1
            if stop_after and not stopped and ended > before and not planned <= protected:
                stopped = stop_after(order[ended - 1])
            due = held.intersection(order[ended : ended + 1])
            held -= due
            for number in (*due, *graph.get_ready()):
                heapq.heappush(ready, number)
            if not ready and not self._running:
                return
            while ready and len(self._running) < self._limits.concurrency:
                record = self.records[number := heapq.heappop(ready)]
                if stop_after and number not in protected:
                    if stopped:
                        continue
                    if self.agents[record.agent].side_effects and number != order[ended]:
                        held.add(number)
                        continue
                planned.remove(number)
                if reason := self._blocked(record):
                    self.skip(number, reason)
                    graph.done(number)
                    break  # others may be ready now, or the run may stop here
                self._start(record, tries=1)
            else:
                graph.done(*self._collect())

    def _blocked(self, record: LiveRecord) -> str | None:
        for number in record.depends_on:
            if (state := self.records[number].state) != "done":
                fate = "failed" if state == "failed" else "was skipped"
                return f"it needs step {number}, which {fate}"
            if isinstance(self.records[number].output, Unrestored):
                return f"it needs step {number}, {NOT_RESTORED}"
        return None

    def _start(self, record: LiveRecord, tries: int) -> None:
        call: Any = self.agents[record.agent].call
        record = record.changed(state="running")
        self.update(record)  # first, so that the journal knows of any side effect
        attempt = self._running[record.number] = Attempt(record, tries, self._loop)
        inputs = {number: self.records[number].output for number in record.depends_on}

        def work() -> None:
            attempt.run(call, self._query, inputs)
            self._ended.put(attempt)

        # A daemon thread, not a pool's: Python joins those at exit, hung or not.
        context = step_context(self._run_key, record.number)
        threading.Thread(target=context.run, args=(work,), daemon=True).start()

    def _collect(self) -> list[int]:
        """Wait until a step ends or runs out of time. Return all that have ended for good."""
        if not self._running:
            return []
        limit = self._limits.timeout or float("inf")
        oldest = next(iter(self._running.values()))
        attempts = []
        with suppress(queue.Empty):
            # Waking each second lets Ctrl-C through on Windows too.
            wait = min(max(oldest.started + limit - time.monotonic(), 0), 1)
            attempts.append(self._ended.get(timeout=wait))
            while True:
                attempts.append(self._ended.get_nowait())
        if time.monotonic() - oldest.started >= limit:
            attempts.append(oldest)
        return [attempt.record.number for attempt in attempts if self._settle(attempt, limit)]

    def _settle(self, attempt: Attempt, limit: float) -> bool:
        number = attempt.record.number
        if self._running.get(number) is not attempt:
            return False  # a late result of an abandoned try
        del self._running[number]
        finished = attempt.result
        attempt.abandon()
        agent = self.agents[attempt.record.agent]
        doubt = "; its effect may still happen" if may_have_acted(attempt.record, agent) else ""
        result = finished or attempt.ending(None, f"{TIMED_OUT} {limit:g} s{doubt}")
        may_retry = attempt.tries <= self._limits.retries and not agent.side_effects
        if result.state == "failed" and may_retry:
            self._start(self.records[number], attempt.tries + 1)
            return False
        self.update(result)
        return True
