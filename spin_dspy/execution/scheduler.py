"""Runs steps as a DAG. Every decision and callback happens on the caller's thread."""

import heapq
import queue
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass

from spin_dspy.errors import InputError
from spin_dspy.execution.attempt import Attempt, BackgroundLoop
from spin_dspy.execution.records import ENDED, LiveRecord
from spin_dspy.plan.agents import Agent

OnStep = Callable[[LiveRecord], None]
StopAfter = Callable[[int], str | None]
TIMED_OUT = "no result within"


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
    ) -> None:
        self.query = query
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

    def skip(self, numbers: Iterable[int], reason: str) -> None:
        """Skip those of the steps that have not started."""
        for number in numbers:
            if self.records[number].state == "planned":
                self.update(self.records[number].changed(state="skipped", error=reason))

    def run(
        self,
        numbers: Iterable[int],
        stop_after: StopAfter | None = None,
        protected: Collection[int] = (),
    ) -> str | None:
        """Execute the steps, and return the reason for stopping early, if there was one.

        `stop_after(k)` is asked when the steps up to k have ended and others have yet to start.
        After a stop, running steps finish, `protected` ones still run, and the rest stay planned.
        """
        order = sorted(numbers)
        frontier = _Frontier(order, self.records)
        ended = 0  # how many of `order` have ended, counting from the first
        held: set[int] = set()
        stopped = None
        while True:
            before = ended
            while ended < len(order) and self.records[order[ended]].state in ENDED:
                ended += 1
            if stop_after and not stopped and ended > before and self._any_planned(order[ended:]):
                stopped = stop_after(order[ended - 1])
            if ended < len(order) and order[ended] in held:
                held.remove(order[ended])
                frontier.offer(order[ended])
            while frontier.ready and len(self._running) < self._limits.concurrency:
                record = self.records[frontier.take()]
                if stop_after and record.number not in protected:
                    if stopped:
                        continue
                    # Until every earlier step has ended, a stop could still make it needless.
                    if self.agents[record.agent].side_effects and record.number != order[ended]:
                        held.add(record.number)
                        continue
                if reason := self._blocked(record):
                    self.skip([record.number], reason)
                    frontier.release(record.number)
                else:
                    self._start(record, tries=1)
            if self._running:
                for number in self._collect():
                    frontier.release(number)
            elif ended == len(order) or self.records[order[ended]].state not in ENDED:
                return stopped

    def _any_planned(self, numbers: Iterable[int]) -> bool:
        return any(self.records[number].state == "planned" for number in numbers)

    def _blocked(self, record: LiveRecord) -> str | None:
        for number in record.depends_on:
            if (state := self.records[number].state) != "done":
                fate = "failed" if state == "failed" else "was skipped"
                return f"it needs step {number}, which {fate}"
        return None

    def _start(self, record: LiveRecord, tries: int) -> None:
        call = self.agents[record.agent].call
        assert call is not None
        record = record.changed(state="running")
        self.update(record)  # first, so that the journal knows of any side effect
        attempt = self._running[record.number] = Attempt(record, tries, self._loop)
        inputs = {number: self.records[number].output for number in record.depends_on}
        attempt.start(call, self.query, inputs, self._ended.put)

    def _collect(self) -> list[int]:
        """Wait until a step ends or runs out of time. Return all that have ended for good."""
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
        result = attempt.result or attempt.ending(None, f"{TIMED_OUT} {limit:g} s")
        attempt.abandon()
        may_retry = attempt.tries <= self._limits.retries
        if result.state == "failed" and may_retry and not self.agents[result.agent].side_effects:
            self._start(self.records[number], attempt.tries + 1)
            return False
        self.update(result)
        return True


class _Frontier:
    """The planned steps whose dependencies have all ended, lowest number first."""

    def __init__(self, numbers: list[int], records: Mapping[int, LiveRecord]) -> None:
        planned = {number for number in numbers if records[number].state == "planned"}
        self._needs = {number: planned & set(records[number].depends_on) for number in planned}
        self._dependants = defaultdict(list)
        for number, needs in self._needs.items():
            for needed in needs:
                self._dependants[needed].append(number)
        self.ready = sorted(number for number, needs in self._needs.items() if not needs)

    def offer(self, number: int) -> None:
        heapq.heappush(self.ready, number)

    def take(self) -> int:
        return heapq.heappop(self.ready)

    def release(self, ended: int) -> None:
        for number in self._dependants[ended]:
            self._needs[number].remove(ended)
            if not self._needs[number]:
                self.offer(number)
