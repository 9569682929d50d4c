"""Programs that version 1 compiled open whole, and decide as they did."""

import gzip
import json
from pathlib import Path

import pytest

import spin_dspy
from spin_dspy.data.logs import read_logs
from spin_dspy.memory.store import open_memory
from support.released import (
    SHIPPED_V1,
    V1,
    cut_of,
    cut_of_draft,
    echo_model,
    stop_of,
    stored_runs,
)

PROGRAMS = ["gated", "band", "no-gate", "settings", "paper", "shipped"]
CLOSE = 1e-3  # embeddings differ a little from one CPU to the next
# These replies go on to write a different plan. Version 1 took the first; `mend` now takes the
# one that the planner ends on, or refuses where it cannot tell which is meant.
REWRITTEN = {
    f"[BASE]Model_16/Q_{number}_trajectory.json"
    for number in (47, 105, 108, 111, 218, 219, 604, 607)
}


def rows(name):
    return [json.loads(line) for line in (V1 / name).read_text().splitlines()]


def program_file(name):
    if name == "shipped":
        return SHIPPED_V1
    path = Path(f"{name}.json")
    path.write_bytes(gzip.decompress((V1 / f"{name}.json.gz").read_bytes()))
    return path


def load(name, **options):
    return spin_dspy.load(program_file(name), echo_model(), **options)


def saved_again(spin):
    spin.save("again.json")
    return spin_dspy.load("again.json", echo_model())


def assert_same_cuts(spin, recorded):
    for run, expected in zip(stored_runs(), recorded, strict=True):
        verdicts = [pytest.approx(verdict, abs=CLOSE) for verdict in expected["verdicts"]]
        assert cut_of(spin, run) == {**expected, "verdicts": verdicts}, run["id"]


def learned(value):
    """Every text and fraction in a program's file, under whatever key."""
    if isinstance(value, dict):
        value = [held for key, held in value.items() if key not in ("format", "signature")]
    if isinstance(value, list):
        return set().union(*map(learned, value))
    return {value} if isinstance(value, str | float) else set()


@pytest.mark.parametrize(
    "row", rows("cuts.jsonl"), ids=lambda row: "-".join([row["program"], *row["settings"]])
)
def test_the_same_cuts_and_verdicts(row):
    assert_same_cuts(load(row["program"]).with_settings(**row["settings"]), row["cuts"])


@pytest.mark.parametrize("name", PROGRAMS)
def test_saving_again_loses_nothing(name):
    spin = saved_again(load(name))
    before, after = (json.loads(p.read_text()) for p in (program_file(name), Path("again.json")))
    assert learned(before) - learned(after) == set()
    assert_same_cuts(spin, next(r["cuts"] for r in rows("cuts.jsonl") if r["program"] == name))


def test_settings_and_origin_are_kept():
    spin = saved_again(load("settings"))
    assert list(spin.settings.never_skip) == ["WorkOrder Agent"]
    assert (spin.settings.repairs, spin.settings.replan) == (1, False)
    assert not spin.settings.use_memory
    assert saved_again(load("no-gate")).settings.stand_in
    assert saved_again(load("no-gate")).origin.variant == "nearest"


def test_loading_gives_no_warning(caplog):
    for name in PROGRAMS:
        load(name)
    assert not caplog.text


@pytest.mark.parametrize("row", rows("stops.jsonl"), ids=lambda row: row["program"])
def test_the_same_verdicts_on_real_outputs(row):
    spin, runs = load(row["program"]), {run["id"]: run for run in stored_runs()}
    for name, expected in row["stops"].items():
        found = stop_of(spin, runs[name])
        assert found["probability"] == pytest.approx(expected["probability"], abs=CLOSE), name
        # Version 1 also stopped where an answer was unlikely, which is not held to.
        if expected["probability"] >= 0.5 or not expected["should_stop"]:
            assert found["should_stop"] == expected["should_stop"], name


def test_a_postgres_memory_opens_whole_and_serves_its_program(database_url):
    import psycopg

    with psycopg.connect(database_url) as connection:
        connection.execute(gzip.decompress((V1 / "memory.sql.gz").read_bytes()))
    [expected] = rows("memory.json")
    memory, first = open_memory(database_url, "dairy"), stored_runs()[0]["steps"][0]
    assert len(memory) == len(expected["nearest"])
    nearest = memory.nearest(first["task"], first["agent"], k=len(memory))
    found = [[step.task, step.agent, step.outcome, step.status, step.scenario] for step in nearest]
    assert found == expected["nearest"]
    assert_same_cuts(load("postgres", memory=database_url), expected["cuts"])


def cut_as_logged(spin, run):
    """Steps kept of a plan that is not mended first. No public call does that."""
    return [len(spin.cut(run.query, run.steps).kept), len(run.steps)]


@pytest.mark.parametrize("form", ["logged", "draft"])
def test_the_shipped_program_makes_the_same_cuts_on_the_real_benchmark(shared, form):
    spin = load("shipped")
    logged = read_logs([shared / "assetopsbench"]).runs
    runs = {"/".join(Path(run.name).parts[-2:]): run for run in logged}
    recorded = rows("benchmark.jsonl")
    assert len(recorded) == 380
    expected = {row["run"]: row[form] for row in recorded if row[form]}
    if form == "logged":
        assert {name: cut_as_logged(spin, runs[name]) for name in expected} == expected
    else:
        found = {name: cut_of_draft(spin, shared, runs[name]) for name in expected}
        assert {name for name in expected if found[name] != expected[name]} <= REWRITTEN
