"""Throughput of `mlflow models serve`, as a ratio to calling the same program in process.

    python benchmarks/serving.py [--plans 100] [--rounds 3]

The program is the shipped gate, and the drafts are the bundled synthetic sample's. One client sends
requests in turn. The ratio by CPU time, the client's and the server's together, holds on a busy
machine too; the one by the clock does not.
"""

import argparse
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import psutil

import spin_dspy
from spin_dspy.data.logs import read_logs
from spin_dspy.data.sample import SAMPLE
from spin_dspy.integrations.mlflow_model import save_model
from spin_dspy.plan.text import render

sys.path.append(str(Path(__file__).resolve().parents[1] / "tests"))
from support.serving import served

BATCH = 25


def timed(work: Callable[[], Any], server: psutil.Process) -> tuple[float, float, Any]:
    """CPU seconds, seconds by the clock, and the result."""
    processes = [psutil.Process(), server, *server.children(recursive=True)]

    def cpu() -> float:
        return sum(sum(process.cpu_times()[:2]) for process in processes)

    before, started = cpu(), time.perf_counter()
    result = work()
    return cpu() - before, time.perf_counter() - started, result


def main() -> None:
    parser = argparse.ArgumentParser(description="Time the served program against a plain call.")
    parser.add_argument("--plans", type=int, default=100)
    parser.add_argument("--rounds", type=int, default=3, help="the quickest one counts")
    options = parser.parse_args()
    spin = spin_dspy.load().with_settings(ask_critic="never", repairs=0)
    runs = [run for run in read_logs([SAMPLE]).runs if len(run.steps) > 1]
    rows = [{"query": run.query, "draft": render(spin_dspy.Plan(steps=run.steps))} for run in runs]
    # Each round has queries of its own, so that no cache on either side can answer them.
    rounds = [
        [{**row, "query": f"{row['query']} ({turn})"} for row in rows[: options.plans]]
        for turn in range(3 * options.rounds)
    ]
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
            ways: dict[str, Callable[[], list[str]]] = {
                "in process": lambda: in_process(rounds.pop()),
                "served, 1 plan a request": lambda: over_http(rounds.pop(), 1),
                f"served, {BATCH} plans a request": lambda: over_http(rounds.pop(), BATCH),
            }
            times: dict[str, list[tuple[float, float]]] = {name: [] for name in ways}
            for _ in range(options.rounds):
                for name, way in ways.items():
                    cpu, clock, texts = timed(way, post.server)
                    times[name].append((cpu / len(texts), clock / len(texts)))
    best = {name: [*map(min, zip(*each, strict=True))] for name, each in times.items()}
    base_cpu, base_clock = best["in process"]
    for name, (cpu, clock) in best.items():
        print(
            f"{name}: {1000 * cpu:.1f} ms of CPU a plan; throughput {base_cpu / cpu:.2f}x by CPU "
            f"time, {base_clock / clock:.2f}x by the clock"
        )


if __name__ == "__main__":
    main()
