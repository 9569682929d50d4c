"""Printing the measures of a compile or an evaluation."""

from collections.abc import Mapping, Sequence
from typing import Any

from spin_dspy.analysis.comparison_page import figure_text, heading
from spin_dspy.cli.output import print_table, say

WRONG_STOPS_SHOWN = 10
PLOT_WIDTH, PLOT_HEIGHT, PLOT_PREMATURE = 61, 11, 0.3
Row = Mapping[str, Any]


def print_rows(title: str, rows: Sequence[Row]) -> None:
    if rows:
        cells = ([figure_text(name, row.get(name)) for name in rows[0]] for row in rows)
        print_table(title, [heading(name) for name in rows[0]], cells)


def interval_text(interval: Sequence[float] | None, sign: str = "") -> str:
    return f"{interval[0]:{sign}.1%} to {interval[1]:{sign}.1%}" if interval else "-"


def print_evidence(title: str, evidence: Row) -> None:
    synthetic = ", synthetic" * evidence["synthetic"]
    print_table(
        f"{title} ({evidence['runs']} plans of {evidence['scenarios']} scenarios{synthetic})",
        ["", "measured", "95% interval, by scenario"],
        (
            [
                heading(name),
                figure_text(name, value),
                interval_text(evidence["intervals"].get(name)),
            ]
            for name, value in evidence["measures"].items()
            if name != "name"
        ),
    )
    _print_curve(evidence)
    if len(evidence["by_source"]) > 1:
        print_rows("By source", evidence["by_source"])
    wrong = evidence["wrong_stops"]
    say(
        f"\nWrong stops: {len(wrong)}"
        + ", of which the first ones" * (len(wrong) > WRONG_STOPS_SHOWN)
    )
    for stop in wrong[:WRONG_STOPS_SHOWN]:
        say(f"  {stop['run']}: kept {stop['kept']}, needed {stop['covered_at']}")
        for name in ("query", "last_kept", "first_skipped"):
            say(f"    {heading(name) + ':':<15}{' '.join(stop[name].split())[:160]}")


def _print_curve(evidence: Row) -> None:
    if not evidence["curve"]:
        return
    grid = [[" "] * PLOT_WIDTH for _ in range(PLOT_HEIGHT)]

    def mark(premature: float, waste: float, symbol: str) -> None:
        if premature <= PLOT_PREMATURE:
            column = round(premature / PLOT_PREMATURE * (PLOT_WIDTH - 1))
            grid[round((1 - waste) * (PLOT_HEIGHT - 1))][column] = symbol

    for column in range(PLOT_WIDTH):
        at = column * PLOT_PREMATURE / (PLOT_WIDTH - 1)
        if reached := [waste for premature, waste in evidence["curve"] if premature <= at]:
            mark(min(at, PLOT_PREMATURE), max(reached), ".")
    symbols = {
        "whole plan": "W",
        "stop at the first repeat": "R",
        "oracle": "O",
        "this program": "*",
    }
    for row in (*evidence["baselines"], evidence["measures"]):
        mark(row["premature"], row["waste_removed"], symbols.get(row["name"], row["name"][-1]))
    say("\nWaste removed (up) against premature stops (across)")
    for index, line in enumerate(grid):
        say(f"  {1 - index / (PLOT_HEIGHT - 1):>4.0%} |{''.join(line).rstrip()}")
    say("       +" + "-" * PLOT_WIDTH)
    say("        " + "".join(f"{share:<20.0%}" for share in (0, 0.1, 0.2, 0.3)).rstrip())
    say("  * this program  . other thresholds  1-4 stop after k  R first repeat  W whole  O oracle")
