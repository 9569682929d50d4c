"""Our model-labelled outcomes for the paper's artifact, so that it needs no `--outcomes`.

Rebuild with `python -m spin_dspy.data.bundled_labels ../shared`, in the checkout.
"""

import argparse
import json
from collections import defaultdict
from collections.abc import Iterable
from functools import cache
from pathlib import Path

from spin_dspy.data.outcomes import VERSION, plan_hash, read_rows, text_hash
from spin_dspy.data.readers.found import FoundRun, Record
from spin_dspy.data.runs import Label, Run

BUNDLED = Path(__file__).with_name("assetopsbench_labels.jsonl")
LABELLED_BY = "bundled (model-labelled)"


def apply_bundled(runs: Iterable[FoundRun]) -> None:
    """Label the artifact's runs. A rerun has the same file name, so the hashes must match too."""
    for found in runs:
        run = found.run
        if run.label or "Q_" not in found.path:
            continue
        rows = _by_file_name().get(found.path.rpartition("/")[2])
        if not rows:
            continue
        planned = plan_hash(run)
        rows = [row for row in rows if row["plan_hash"] == planned]
        if not rows:
            continue
        outputs = outputs_hash(run)
        row = max(rows, key=lambda r: (found.path.endswith(r["run"]), r["outputs_hash"] == outputs))
        # The same plan run again covers the query at the same step, but may answer it elsewhere.
        judged = row["outputs_hash"] == outputs
        answered_at = row["answered_at"] if judged else None
        run.label = Label(row["covered_at"], answered_at, row["sure"], LABELLED_BY, judged)


def outputs_hash(run: Run) -> str:
    return text_hash(step.output or "" for step in run.steps)


def bundle(labels: Path, runs: Iterable[Run]) -> str:
    """Give the text of the bundled file: each label with its run's hashes, and no logged text."""
    by_name = {run.name: run for run in runs}
    lines = []
    for _, label in read_rows(labels):
        run = by_name[label["run"]]
        row = {
            "version": VERSION,
            **{key: label.get(key) for key in ("run", "steps", "covered_at", "answered_at")},
            "sure": label["sure"],
            "plan_hash": plan_hash(run),
            "outputs_hash": outputs_hash(run),
        }
        lines.append(json.dumps(row) + "\n")
    return "".join(lines)


@cache
def _by_file_name() -> dict[str, list[Record]]:
    rows = defaultdict(list)
    for _, row in read_rows(BUNDLED):
        rows[row["run"].rpartition("/")[2]].append(row)
    return rows


if __name__ == "__main__":
    from spin_dspy.data.logs import read_logs
    from spin_dspy.files import write_text

    parser = argparse.ArgumentParser(description="Rebuild the bundled labels.")
    parser.add_argument("shared", type=Path, help="the folder with assetopsbench/ and labels/")
    shared = parser.parse_args().shared
    logs = read_logs(shared / "assetopsbench")
    write_text(BUNDLED, bundle(shared / "labels" / "assetopsbench.jsonl", logs.runs))
