"""How often the judge of outputs doubts outputs that it was not trained on.

    python benchmarks/output_judge.py [--part development] [--shared ../shared]

The sealed part has no labels made for the judge, so its rows go by what the logs already say.
"""

import argparse
import time
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

import numpy as np
from replay import transformer_runs
from scipy.special import expit
from sklearn.model_selection import KFold

from spin_dspy.cli.output import percent, print_table, say
from spin_dspy.data.runs import Run, StepRecord
from spin_dspy.data.tool_errors import hidden_error
from spin_dspy.modules.misses import READ_CHARACTERS, looks_like_a_miss, output_start
from spin_dspy.optimizers.training import output_judge as training
from spin_dspy.scorers.output_judge import LIKELY, UNIT, features, judge_text

Rows = dict[str, list[float]]
KINDS = {True: "results", False: "no results"}


def development(shared: Path) -> Rows:
    rows = defaultdict(list)
    written = training.written_outputs()
    real = training.real_outputs(training.executed_runs(shared, "training"))
    for seen, unseen in KFold(5, shuffle=True, random_state=training.SEED).split(written):
        fitted = training.fit([written[index] for index in seen] + real)
        odds = features([written[index].text for index in unseen]) @ np.array(fitted.weights)
        for index, probability in zip(unseen, expit(UNIT * odds + fitted.bias), strict=True):
            rows[f"written {KINDS[written[index].gave_result]}, five folds"].append(probability)
    for output in training.real_outputs(training.executed_runs(shared, "development")):
        rows[f"AssetOpsBench {KINDS[output.gave_result]}"].append(judge_text(output.text))
    return rows


def sealed(shared: Path) -> Rows:
    benchmark, transformers = training.executed_runs(shared, "sealed"), transformer_runs(shared)
    steps = [step for run in benchmark for step in run.steps]
    calls = [step for run in transformers for step in run.steps]
    errors = {hidden_error(step.output) or step.error for step in calls}
    return {
        "AssetOpsBench answers": judge_steps(answers(benchmark)),
        **{
            f"AssetOpsBench steps graded {grade}": judge_steps(s for s in steps if s.grade == grade)
            for grade in ("accomplished", "not accomplished")
        },
        "transformer answers": judge_steps(answers(transformers)),
        "transformer outputs with no error": judge_steps(calls),
        "transformer errors, as plain text": [judge_text(e[:READ_CHARACTERS]) for e in errors if e],
    }


def answers(runs: list[Run]) -> list[StepRecord]:
    return [run.steps[run.answered_at - 1] for run in runs if run.answered_at]


def judge_steps(steps: Iterable[StepRecord]) -> list[float]:
    """Each distinct output once. Errors and empty outputs never reach the judge."""
    return [judge_text(t) for t in {output_start(s) for s in steps if not looks_like_a_miss(s)}]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--part", choices=["development", "sealed"], default="development")
    parser.add_argument("--shared", type=Path, default=Path(__file__).parents[2] / "shared")
    arguments = parser.parse_args()
    if not (arguments.shared / "assetopsbench").is_dir():
        parser.exit(0, f"skipped: the real logs are not in {arguments.shared}\n")
    rows = (sealed if arguments.part == "sealed" else development)(arguments.shared)
    table = []
    for name, probabilities in sorted(rows.items()):
        count, doubted = len(probabilities), sum(each < LIKELY for each in probabilities)
        table.append([name, count, doubted, percent(doubted / count if count else None)])
    print_table(f"The judge, {arguments.part}", ["outputs", "count", "doubted", "share"], table)
    texts = [output.text for output in training.written_outputs()[::10]]
    started = time.process_time()
    for text in texts:
        judge_text(text)
    say(f"\n{1000 * (time.process_time() - started) / len(texts):.1f} ms of CPU an output")


if __name__ == "__main__":
    main()
