"""Throughput of `mlflow models serve`, as a ratio to calling the same program in process.

    python benchmarks/serving.py [--rounds 8]

The program is the shipped gate, and the drafts are the bundled synthetic sample's. One client sends
requests in turn, and the ways take turns every 25 plans. The ratio by CPU time, the client's and
the server's together, holds on a busy machine too; the one by the clock does not.
"""

import argparse
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from itertools import count, cycle, islice
from pathlib import Path
from typing import Any

import numpy as np
import psutil

import spin_dspy
from spin_dspy.data.logs import read_logs
from spin_dspy.data.sample import SAMPLE
from spin_dspy.integrations.mlflow_model import save_model
from spin_dspy.plan.steps import Plan
from spin_dspy.plan.text import render

sys.path.append(str(Path(__file__).resolve().parents[1] / "tests"))
from support.serving import served

BATCH = 25


def timed(work: Callable[[], Any], server: psutil.Process) -> tuple[float, float]:
    """CPU seconds, and seconds by the clock."""
    processes = [psutil.Process(), server, *server.children(recursive=True)]

    def cpu() -> float:
        return sum(sum(process.cpu_times()[:2]) for process in processes)

    before, started = cpu(), time.perf_counter()
    work()
    return cpu() - before, time.perf_counter() - started


def main() -> None:
    parser = argparse.ArgumentParser(description="Time the served program against a plain call.")
    parser.add_argument("--rounds", type=int, default=8, help=f"of {BATCH} plans each")
    options = parser.parse_args()
    spin = spin_dspy.load().with_settings(ask_critic="never", repairs=0)
    runs = [run for run in read_logs([SAMPLE]).runs if len(run.steps) > 1]
    rows = [{"query": run.query, "draft": render(Plan(steps=[*run.steps]))} for run in runs]
    with tempfile.TemporaryDirectory() as folder:
        save_model(spin, Path(folder, "model"))
        with served(str(Path(folder, "model"))) as post:

            def in_process(rows: list[dict[str, str]]) -> list[str]:
                return [spin(**row).text for row in rows]

            def over_http(rows: list[dict[str, str]], size: int) -> list[str]:
                replies = (
                    post({"inputs": rows[at : at + size]}) for at in range(0, len(rows), size)
                )
                return [result["text"] for _, reply in replies for result in reply["predictions"]]

            if over_http(rows[:BATCH], 1) != in_process(rows[:BATCH]):  # this warms both up, too
                raise SystemExit("the server's cuts differ from the program's")
            ways: dict[str, Callable[[list[dict[str, str]]], list[str]]] = {
                "in process": in_process,
                "served, 1 plan a request": partial(over_http, size=1),
                f"served, {BATCH} plans a request": partial(over_http, size=BATCH),
            }
            seconds = {name: np.zeros(2) for name in ways}
            endless, tags = cycle(rows), count()
            for _ in range(options.rounds):
                batch = list(islice(endless, BATCH))
                for name, way in ways.items():
                    # No query is sent twice, so that no cache on either side can answer it.
                    tag = f" ({next(tags)})"
                    tagged = [{**row, "query": row["query"] + tag} for row in batch]
                    seconds[name] += timed(partial(way, tagged), post.server)
    for name, spent in seconds.items():
        by_cpu, by_clock = seconds["in process"] / spent
        print(
            f"{name}: {1000 * spent[0] / options.rounds / BATCH:.1f} ms of CPU a plan; "
            f"throughput {by_cpu:.2f}x by CPU time, {by_clock:.2f}x by the clock"
        )


if __name__ == "__main__":
    main()
