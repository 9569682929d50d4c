"""The compiled program against the paper's loop, on the embedded model: calls, time and memory."""

import argparse
import cProfile
import pstats
import resource
import statistics
import subprocess
import sys
import time
from pathlib import Path

import spin_dspy
from spin_dspy.cli.output import print_table
from spin_dspy.data.logs import read_logs
from spin_dspy.data.runs import Run
from spin_dspy.lm.usage import metered
from spin_dspy.plan.text import render

STEPS = 5
ONE_CUT = "import sys, spin_dspy; spin_dspy.load(sys.argv[1])(query=sys.argv[2], draft=sys.argv[3])"


def draft_of(run: Run) -> str:
    return render(spin_dspy.Plan(steps=[*run.steps]))


def five_step_plans(runs: list[Run], count: int) -> list[Run]:
    """One for each of the first scenarios that has one, so that no embedding is cached."""

    def stays_five(run: Run) -> bool:
        try:
            return len(spin_dspy.mend(draft_of(run)).steps) == STEPS
        except spin_dspy.InvalidPlan:
            return False

    fitting = {run.scenario: run for run in runs if len(run.steps) == STEPS and stays_five(run)}
    return [*fitting.values()][:count]


def cost(spin: spin_dspy.Spin, runs: list[Run], profile: bool) -> tuple[float, float]:
    """Median seconds and mean calls for a plan. The first plan only warms up."""
    spin(query=runs[0].query, draft=draft_of(runs[0]))
    seconds = []
    profiler = cProfile.Profile()
    with metered() as meter:
        for run in runs[1:]:
            started = time.perf_counter()
            if profile:
                profiler.runcall(spin, query=run.query, draft=draft_of(run))
            else:
                spin(query=run.query, draft=draft_of(run))
            seconds.append(time.perf_counter() - started)
    if profile:
        pstats.Stats(profiler).strip_dirs().sort_stats("tottime").print_stats(6)
    return statistics.median(seconds), meter.usage.calls / len(seconds)


def peak_megabytes(program: Path, run: Run) -> float:
    """Of a new process that loads the program and cuts one plan."""
    command = [sys.executable, "-c", ONE_CUT, str(program), run.query, draft_of(run)]
    subprocess.run(command, check=True)
    return resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 1000


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("program", type=Path, help="from `spin-dspy compile` on the same logs")
    parser.add_argument("--data", type=Path, default=Path("../shared"))
    parser.add_argument("--plans", type=int, default=10)
    parser.add_argument("--profile", action="store_true", help="show where the time goes")
    arguments = parser.parse_args()
    if not (logs := arguments.data / "assetopsbench").is_dir():
        print(f"skipped: there are no logs in {logs}")
        return
    runs = five_step_plans(read_logs([logs]).runs, arguments.plans + 1)
    # First, because a child's peak counts what its parent held when it started.
    memory = peak_megabytes(arguments.program, runs[0])
    compiled = spin_dspy.load(arguments.program)
    paper = spin_dspy.Spin()
    paper.memory, paper.critic.logprobs = compiled.memory, True
    ours, theirs = (cost(spin, runs, arguments.profile) for spin in (compiled, paper))
    print_table(
        f"{len(runs) - 1} five-step plans",
        ["", "compiled", "the paper's loop", "ratio"],
        [
            ["seconds", f"{ours[0]:.3f}", f"{theirs[0]:.2f}", f"{theirs[0] / ours[0]:.0f}x faster"],
            ["model calls", f"{ours[1]:.1f}", f"{theirs[1]:.1f}", f"{ours[1] / theirs[1]:.0%}"],
            ["peak memory", f"{memory:.0f} MB", None, None],
        ],
    )


if __name__ == "__main__":
    main()
