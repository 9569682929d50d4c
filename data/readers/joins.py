"""Joining to each run what other files say of it, and counting copies once."""

from collections import defaultdict
from pathlib import PurePath

import networkx as nx

from spin_dspy.data.readers.collect import Collection
from spin_dspy.data.readers.found import FoundGrade, FoundRun
from spin_dspy.data.readers.names import RunIndex
from spin_dspy.data.splits import question_key


def drop_copies(runs: list[FoundRun]) -> list[FoundRun]:
    """Keep one of each log. A copy from outside any arm counts with the first arm that has it."""
    arms = {found.content: found.arm for found in reversed(runs) if found.arm}
    groups = defaultdict(list)
    for found in runs:
        groups[found.content, found.arm or arms.get(found.content)].append(found)
    copies: set[int] = set()
    for group in groups.values():
        if len(group) > 1:
            # The copy that lay beside its other files knows the most.
            kept, *rest = sorted(
                group, key=lambda f: (f.snapshot, -len(f.run.effort), f.arm is None)
            )
            kept.copies = tuple(rest)
            labels = (f.run.label for f in (kept, *rest) if len(f.run.steps) == len(kept.run.steps))
            kept.run.label = next(filter(None, labels), None)
            copies.update(map(id, rest))
    return [found for found in runs if id(found) not in copies]


def join_scenarios(collection: Collection) -> None:
    """Name each scenario after its question, never its id: ids collide between domains."""
    expected = {question_key(s.question): s.expected for s in collection.scenarios if s.expected}
    keys: dict[str, str] = {}
    first_of_group: dict[tuple[str, str, str], str] = {}
    paraphrases: nx.Graph[str] = nx.Graph()
    for found in collection.runs:
        run = found.run
        key = keys.get(run.query) or keys.setdefault(run.query, question_key(run.query))
        run.scenario = run.scenario or key  # a run from memory keeps its own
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
    for path, grade in collection.grades:
        # A folder often holds each grade twice: alone, and in a summary of them all.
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
