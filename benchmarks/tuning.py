"""Does tuning help a real model? A compile on AssetOpsBench's logs, with Granite 3.3 2B as critic.

    python benchmarks/tuning.py [--shared ../shared] [--api-base http://127.0.0.1:8080/v1]

It replays `tuning_replies.jsonl`, and logs the compile to MLflow. With `--api-base` it asks the
model whatever is not recorded, and adds that. A change to the critic's prompt or demos needs a
new recording, which takes about six hours on 2 cores.
"""

import argparse
import logging
from pathlib import Path

from recorded_model import recorded_model

from spin_dspy.analysis.comparison_text import cell_text, heading
from spin_dspy.cli.output import print_table, say
from spin_dspy.data.logs import read_logs
from spin_dspy.data.runs import Run
from spin_dspy.data.splits import split
from spin_dspy.lm.models import using
from spin_dspy.modules.plan_critic import list_steps
from spin_dspy.optimizers.budget import shuffled_by_scenario
from spin_dspy.optimizers.comparison import compare_cuts
from spin_dspy.optimizers.jobs import compile_program
from spin_dspy.optimizers.options import DEFAULT_OPTIMIZERS, PLAN, Options
from spin_dspy.optimizers.table import cut_runs
from spin_dspy.optimizers.tracking import tracked
from spin_dspy.optimizers.variants import Variant
from spin_dspy.program import Spin

REPLIES = Path(__file__).with_name("tuning_replies.jsonl")
MODEL = "granite-3.3-2b"
PLANS = (60, 20, 50)  # for training, validation and the test, spread over each part's scenarios
CALLS = 950


def chosen_runs(shared: Path) -> list[Run]:
    """Distinct plans of two steps or more that cover their query, and that nothing had cut."""
    runs = sorted(read_logs([shared / "assetopsbench"]).runs, key=lambda run: run.name)
    distinct = {
        (run.query, list_steps(run.steps)): run
        for run in runs
        if run.needed and not run.already_cut and len(run.steps) > 1
    }
    parts = zip(split(distinct.values()), PLANS, strict=True)
    return [run for part, count in parts for run in shuffled_by_scenario(part)[:count]]


def print_every_prompt(program: Spin, variants: list[Variant], test: list[Run]) -> None:
    """A compile does not test a variant that it dropped, nor more plans than it can pay for."""
    cuts = {variant.name: variant.table.cuts(variant.program, test) for variant in variants}
    cuts["gate alone"] = cut_runs(program.with_settings(ask_critic="never"), test)
    comparison = compare_cuts(cuts, variants, "gate alone", PLAN)
    lines = []
    for row in comparison["rows"]:
        figures = [cell_text(name, row["figures"].get(name)) for name in comparison["shown"]]
        gain = row["figures"]["auc"]["gain"]
        lines.append([row["name"], *figures, gain and f"{gain[0]:+.2f} to {gain[1]:+.2f}"])
    title = f"Every prompt, on {len(test)} plans of {comparison['scenarios']} unseen scenarios"
    print_table(title, ["", *map(heading, comparison["shown"]), "AUC less the untuned"], lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shared", type=Path, default=Path("../shared"))
    parser.add_argument("--api-base", metavar="URL")
    parser.add_argument("--replies", type=Path, default=REPLIES, metavar="FILE")
    arguments = parser.parse_args()
    if not (arguments.shared / "assetopsbench").is_dir():
        print(f"skipped: there are no logs in {arguments.shared}")
        return
    logging.basicConfig(format="%(asctime)s %(message)s")
    logging.getLogger("spin_dspy").setLevel(logging.INFO)
    runs = chosen_runs(arguments.shared)
    lm = recorded_model(MODEL, arguments.replies, arguments.api_base)
    options = Options(lm, optimizers=(*DEFAULT_OPTIMIZERS, "mipro"), max_calls=CALLS)
    with tracked("assetopsbench", runs, options) as tracker:
        program, variants = compile_program(runs, options)
        say(str(tracker.log(program, variants)))
    with using(lm):
        print_every_prompt(program, variants, split(runs).test)


if __name__ == "__main__":
    main()
