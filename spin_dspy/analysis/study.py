"""All that `report` finds, as records, as JSON and as CSV files."""

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path, PurePath
from typing import Any

from spin_dspy.analysis.arms import Arms, ArmSummary, Comparison, compare, summarise
from spin_dspy.analysis.failure_modes import MODES, ModeLabels, ModeRates, mode_rates
from spin_dspy.data.outcomes_writer import csv_text
from spin_dspy.files import write_text

VERSION = 1
Row = dict[str, Any]


@dataclass(frozen=True, slots=True)
class Study:
    """Everything is by source. The baseline comes first, and has no comparison."""

    summaries: dict[str, ArmSummary]
    comparisons: dict[str, Comparison]
    failure_modes: dict[str, ModeRates]

    def name(self, source: str) -> str:
        """A folder's last part, where that tells the arms apart."""
        names = [PurePath(other).name for other in self.summaries]
        short = PurePath(source).name if len(set(names)) == len(names) else source
        name = short or source
        return f"{name} (synthetic)" if self.summaries[source].synthetic else name


def make_study(
    arms: Arms, baseline: str, empty_logs: Sequence[str] = (), labels: ModeLabels | None = None
) -> Study:
    arms = {baseline: arms[baseline], **arms}
    others = {
        source: compare(arms, source, baseline, empty_logs) for source in arms if source != baseline
    }
    return Study(
        {source: summarise(source, runs) for source, runs in arms.items()},
        {source: comparison for source, comparison in others.items() if comparison.paired},
        mode_rates(arms, labels) if labels else {},
    )


def as_json(study: Study) -> list[Row]:
    rows = []
    for source, summary in study.summaries.items():
        comparison, rates = study.comparisons.get(source), study.failure_modes.get(source)
        row = {"version": VERSION, **_totals(summary), **summary.means}
        row["deviations"] = summary.deviations
        row["against_baseline"] = asdict(comparison) if comparison else None
        row["failure_modes"] = asdict(rates) if rates else None
        rows.append(row)
    return rows


def save_tables(study: Study, folder: Path) -> list[Path]:
    """Write the JSON, and a CSV file for each table that has rows."""
    tables = {
        "arms": [
            _totals(arm) | arm.means | {f"{name}_sd": sd for name, sd in arm.deviations.items()}
            for arm in study.summaries.values()
        ],
        "lengths": [
            {"source": source} | {k: v for k, v in asdict(comparison).items() if k != "paired"}
            for source, comparison in study.comparisons.items()
        ],
        "matched": [
            {"source": source, "measure": measure} | asdict(pair)
            for source, comparison in study.comparisons.items()
            for measure, pair in comparison.paired.items()
        ],
        "failure_modes": [
            {"source": source, "scenarios": rates.scenarios}
            | {"mode": mode, "name": MODES[mode], "share": share}
            for source, rates in study.failure_modes.items()
            for mode, share in rates.shares.items()
        ],
    }
    texts = {
        f"{name}.csv": csv_text([rows[0], *(row.values() for row in rows)])
        for name, rows in tables.items()
        if rows
    }
    texts["report.json"] = json.dumps(as_json(study), indent=2) + "\n"
    for name, text in texts.items():
        write_text(folder / name, text)
    return [folder / name for name in texts]


def _totals(summary: ArmSummary) -> Row:
    return {name: getattr(summary, name) for name in ("source", "runs", "steps", "synthetic")}
