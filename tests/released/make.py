"""How the files in v1/ were made, from the synthetic sample. They are never made again.

It needs the release that wrote version 1 of each format (commit bb0089f), whose insides it uses:

    PYTHONPATH=tests python tests/released/make.py programs|gates|benchmark|files|postgres
"""

import gzip
import json
import os
import shutil
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import spin_dspy
from spin_dspy.cli.main import main
from spin_dspy.data.logs import read_logs
from spin_dspy.data.sample import SAMPLE
from spin_dspy.loading import SHIPPED
from spin_dspy.memory.store import logged_steps, open_memory
from spin_dspy.optimizers.compile import compile_program
from spin_dspy.optimizers.options import Options
from support.critics import ORDERS, answering, knows_the_sample
from support.execution import replies, steps_of, text_of
from support.loopback import model_server
from support.models import scripted
from support.released import (
    RELEASED,
    SHIPPED_V1,
    V1,
    cut_of,
    cut_of_draft,
    echo_model,
    stop_of,
    stored_runs,
)

TRAINED_ON = 45  # scenarios; the stored runs come from the others


def write_lines(name, rows):
    (V1 / name).write_text("".join(json.dumps(row) + "\n" for row in rows))


def save(name, spin):
    spin.save("spin.json")
    (V1 / f"{name}.json.gz").write_bytes(gzip.compress(Path("spin.json").read_bytes(), mtime=0))
    return spin_dspy.load("spin.json", echo_model(), os.environ.get("POSTGRES_URL"))


def programs():
    rows = [json.loads(line) for line in SAMPLE.read_text().splitlines()]
    scenarios = sorted({row["scenario"] for row in rows})
    trained = set(scenarios[::2][:TRAINED_ON])
    Path("train.jsonl").write_text(
        "".join(json.dumps(row) + "\n" for row in rows if row["scenario"] in trained)
    )
    unseen = [row for row in rows if row["scenario"] not in trained and len(row["steps"]) > 2]
    write_lines("runs.jsonl", unseen[:: len(unseen) // 12][:12])

    def compiled(*optimizers, **options):
        knowing = scripted(answering(knows_the_sample))
        options = Options(knowing, optimizers=optimizers, risk=0.15, **options)
        return compile_program(read_logs(["train.jsonl"]).runs, options).program

    gated = compiled("gate")
    # So few runs never earn a band, so it is opened by hand.
    band = compiled("labeled")
    band.stopper.critic = compiled("labeled", gate=False).stopper.critic
    band.stopper.rule = band.stopper.rule.model_copy(
        update={"low": 0.2, "threshold": 0.6, "high": 0.95, "slope": 0.8, "shift": 0.1}
    )
    no_gate = compiled("nearest", gate=False, simulator="nearest")
    # With a threshold that lets both of the echo's answers show.
    no_gate.stopper.rule = no_gate.stopper.rule.model_copy(update={"threshold": 0.55})
    settings = compiled("labeled", module="planner", base=band).with_settings(
        never_skip=[ORDERS], use_memory=False, repairs=1, replan=False
    )
    made = {"gated": gated, "band": band, "no-gate": no_gate, "settings": settings}
    loaded = {name: save(name, spin) for name, spin in {**made, "paper": spin_dspy.Spin()}.items()}
    shutil.copy(SHIPPED, SHIPPED_V1)
    loaded["shipped"] = spin_dspy.load(SHIPPED_V1, echo_model())

    def cut_rows(name, spin, **settings):
        spin = spin.with_settings(**settings)
        cuts = [cut_of(spin, run) for run in stored_runs()]
        return {"program": name, "settings": settings, "cuts": cuts}

    write_lines(
        "cuts.jsonl",
        [
            *(cut_rows(name, spin) for name, spin in loaded.items()),
            cut_rows("band", loaded["band"], use_gate=False),
            cut_rows("band", loaded["band"], simulate=False),
            cut_rows("gated", loaded["gated"], criticise=False),
        ],
    )
    answered = [run for run in stored_runs() if 0 < (run["answered_at"] or 0) < len(run["steps"])]
    write_lines(
        "stops.jsonl",
        [
            {"program": name, "stops": {run["id"]: stop_of(spin, run) for run in answered}}
            for name, spin in loaded.items()
        ],
    )


def benchmark():
    shared = RELEASED.parents[2] / "shared"
    spin = spin_dspy.load(SHIPPED_V1)
    runs = [r for r in read_logs(shared / "assetopsbench").runs if r.outcome and not r.already_cut]
    write_lines(
        "benchmark.jsonl",
        [
            {
                "run": "/".join(Path(run.name).parts[-2:]),
                "logged": [spin.stopper(run.query, run.steps, spin.settings).kept, len(run.steps)],
                "draft": cut_of_draft(spin, shared, run),
            }
            for run in runs
        ],
    )


def files():
    def read(step, inputs):
        if step.number == 3:
            raise ConnectionError("the gauge is offline")
        return {"litres": 320}

    agents = [
        spin_dspy.Agent("Gauge", "Reads tanks.", read),
        spin_dspy.Agent("Orders", "Orders refills.", lambda *_: "Order 7", side_effects=True),
    ]
    draft = text_of(steps_of("Gauge", ("Orders", 1), "Gauge", ("Gauge", 3)))
    other = draft.replace("task 3", "read the spare gauge").replace("task 4", "compare")
    spin = spin_dspy.Spin(scripted(replies(plan=other, answer="It holds 320 litres [step 1].")))
    options = {"draft": draft, "synthetic": True, "concurrency": 1}
    finished = spin.with_settings(replan=False).run("Refill the tank", agents, **options)
    shutil.copy(finished.journal, V1 / "journal-finished.jsonl")

    def interrupt(record):
        if record.agent == "Orders":
            raise KeyboardInterrupt

    draft = text_of(steps_of("Gauge", ("Orders", 1), ("Advisor", 1, 2)))
    agents.append(spin_dspy.Agent("Advisor", "Advises.", lambda *_: "Wait."))
    with suppress(KeyboardInterrupt):
        options |= {"draft": draft, "stop": False, "journals": "cut", "on_step": interrupt}
        spin.run("Refill the tank", agents, **options)
    shutil.copy(next(Path("cut").glob("*.jsonl")), V1 / "journal-interrupted.jsonl")

    labels = ("labelled", "covered_at", "answered_at")
    bare = [{key: run[key] for key in run if key not in labels} for run in stored_runs()]
    write_lines("unlabelled.jsonl", bare[:4])
    shutil.copy(V1 / "unlabelled.jsonl", ".")
    with model_server(replies(covered_at=2, answered_at=3, sure=True)) as server:
        for name in ("outcomes.jsonl", "outcomes.csv"):
            model = ["--lm", "hosted_vllm/judge", "--api-base", server.url]
            assert main(["label", "unlabelled.jsonl", "--out", name, *model]) == 0
            shutil.copy(name, V1)


def postgres():
    """Needs an empty database in POSTGRES_URL, and pg_dump on the path."""
    url = os.environ["POSTGRES_URL"]
    memory = open_memory(url, "dairy")
    memory.add(logged_steps(read_logs([V1 / "runs.jsonl"]).runs[:6]))
    dump = subprocess.check_output(["pg_dump", "--inserts", "--no-owner", url], text=True)
    # Without psql's own commands, any client can restore it.
    lines = [line for line in dump.splitlines(keepends=True) if not line.startswith(("\\", "--"))]
    (V1 / "memory.sql.gz").write_bytes(gzip.compress("".join(lines).encode(), mtime=0))
    spin = spin_dspy.Spin()
    spin.stopper.memory, spin.origin.memory_name = memory, "dairy"
    spin = save("postgres", spin)
    first = stored_runs()[0]["steps"][0]
    nearest = memory.nearest(first["task"], first["agent"], k=len(memory))
    expected = {
        "nearest": [[s.task, s.agent, s.outcome, s.status, s.scenario] for s in nearest],
        "cuts": [cut_of(spin, run) for run in stored_runs()],
    }
    write_lines("memory.json", [expected])


def gates():
    """The linear gate and its output gate, fitted to the small plans of `support.gate_runs`."""
    from spin_dspy.optimizers.gate_training import GateTrainer, output_gate_from
    from support.gate_runs import plant_runs

    trainer = GateTrainer(plant_runs())
    fitted = [trainer.fit().model_dump(), output_gate_from(trainer.out_of_fold()).model_dump()]
    (V1 / "gates.json.gz").write_bytes(gzip.compress(json.dumps(fitted).encode(), mtime=0))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        globals()[sys.argv[1]]()
