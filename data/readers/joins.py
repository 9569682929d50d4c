"""Joining to each run what other files say of it, and counting copies once."""

import os
from collections import defaultdict
from pathlib import PurePath

import msgspec
import networkx as nx

from spin_dspy.data.readers import sources
from spin_dspy.data.readers.artifact import add_plan, add_planning_effort
from spin_dspy.data.readers.artifact_layout import companions_of, place_of
from spin_dspy.data.readers.collect import MAX_PLAN_FILE, Collection, read_plan
from spin_dspy.data.readers.found import FoundGrade, FoundRun, Unreadable
from spin_dspy.data.readers.names import RunIndex
from spin_dspy.data.splits import question_key
from spin_dspy.errors import InputError


def join_artifact(collection: Collection) -> None:
    """Look beside `trajectory/` for each run's plan and timing, even if only it was given."""
    plans = {found.path: found for found in collection.runs if found.path.endswith("_plan.txt")}
    executed_plans = set()
    for found in list(collection.runs):
        place = place_of(found.path)
        if place is None:
            continue
        found.run.already_cut |= place.already_cut
        companions = companions_of(found.path)
        if companions is None:
            continue
        plan = plans.get(companions.plan) or _plan_if_any(companions.plan)
        if plan and add_plan(found.run, plan.run):
            executed_plans.add(companions.plan)
        if os.path.exists(companions.effort):
            try:
                effort = sources.decode(sources.read_bytes(companions.effort, MAX_PLAN_FILE))
                add_planning_effort(found.run, effort)
            except (Unreadable, msgspec.ValidationError, OSError) as error:
                collection.skip(companions.effort, error)
        if os.path.exists(companions.scenarios):
            collection.add_file(companions.scenarios)
    if executed_plans:
        collection.runs = [found for found in collection.runs if found.path not in executed_plans]


def drop_copies(runs: list[FoundRun]) -> list[FoundRun]:
    """Keep one of each log. Equal logs of two of the artifact's arms are two runs."""
    first: dict[int, FoundRun] = {}
    repeated: dict[int, list[FoundRun]] = {}
    for found in runs:
        original = first.setdefault(found.content, found)
        if original is not found:
            repeated.setdefault(found.content, [original]).append(found)
    copies: set[int] = set()
    for equals in repeated.values():
        by_arm = defaultdict(list)
        for found in equals:
            place = place_of(found.path)
            by_arm[place.arm if place else None].append(found)
        if len(by_arm) > 1 and None in by_arm:
            strays = by_arm.pop(None)
            next(iter(by_arm.values())).extend(strays)
        for group in by_arm.values():
            # The copy that lay beside its timing knows the most.
            kept, *rest = sorted(group, key=lambda found: -len(found.run.effort))
            kept.copies = tuple(rest)
            kept.run.label = next((f.run.label for f in group if f.run.label), None)
            copies.update(map(id, rest))
    return [found for found in runs if id(found) not in copies] if copies else runs


def join_scenarios(collection: Collection) -> None:
    """Name each scenario after its question, never its id: ids collide between domains."""
    expected = {question_key(s.question): s.expected for s in collection.scenarios if s.expected}
    keys: dict[str, str] = {}
    first_of_group: dict[tuple[str, str, str], str] = {}
    paraphrases: nx.Graph[str] = nx.Graph()
    for found in collection.runs:
        run = found.run
        key = keys.get(run.query) or keys.setdefault(run.query, question_key(run.query))
        run.scenario = key
        run.expected = run.expected or expected.get(key)
        if found.group:
            scope = (found.path.rpartition("/")[0], run.source, found.group)
            first = first_of_group.setdefault(scope, key)
            if first != key:
                paraphrases.add_edge(first, key)
    if paraphrases:
        _merge_paraphrases(collection.runs, paraphrases)


def join_grades(collection: Collection, index: RunIndex) -> None:
    """Set `passed` on each run that an evaluation report or a judge log grades."""
    verdicts: dict[int, tuple[FoundRun, set[bool]]] = {}
    seen = set()
    # Single reports come first, so that the aggregate's repeats are the ones passed over.
    for path, grade in sorted(collection.grades, key=lambda item: "_aggregate" in item[0]):
        if (key := (path.rpartition("/")[0], grade)) in seen:
            continue
        seen.add(key)
        matches = _nearest(_graded_by(grade, index), path)
        about = grade.file or grade.run_id or grade.scenario_id
        if len(matches) != 1:
            count = f"{len(matches)} runs" if matches else "no run"
            collection.skip(path, f"the grade of {about} matches {count}")
        elif grade.passed is None:
            collection.warnings.append(
                f"{collection.shown(path)}: the judge itself failed on {about}, so it is no grade"
            )
        else:
            verdicts.setdefault(id(matches[0]), (matches[0], set()))[1].add(grade.passed)
    for found, passed in verdicts.values():
        if len(passed) == 1:
            found.run.passed = next(iter(passed))
        else:
            collection.warnings.append(f"{found.run.name}: its grades disagree, so none is used")


def _plan_if_any(path: str) -> FoundRun | None:
    try:
        return read_plan(path)
    except (Unreadable, InputError, OSError):
        return None


def _merge_paraphrases(runs: list[FoundRun], paraphrases: "nx.Graph[str]") -> None:
    """A group takes the key of its earliest question, which appending to a log cannot change."""
    merged: dict[str, str] = {}
    for found in runs:
        key = found.run.scenario
        if key in paraphrases and key not in merged:
            merged |= dict.fromkeys(nx.node_connected_component(paraphrases, key), key)
        found.run.scenario = merged.get(key, key)


def _graded_by(grade: FoundGrade, index: RunIndex) -> list[FoundRun]:
    if grade.file:
        return index.by_file_name(grade.file)
    return index.by_ids(grade.run_id, grade.scenario_id)


def _nearest(matches: list[FoundRun], path: str) -> list[FoundRun]:
    """Where two experiments reuse names, a grade belongs to the run in the closest folder."""
    if len(matches) < 2:
        return matches
    shared = [len(set(PurePath(path).parents) & set(PurePath(f.path).parents)) for f in matches]
    closest = max(shared)
    return [found for found, length in zip(matches, shared, strict=True) if length == closest]
