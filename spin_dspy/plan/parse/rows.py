"""Steps that come as rows of keys and values: from JSON, XML, a table or a user's objects.

Each key is read as a field, kept among a step's extras, or is the cause of a problem.
"""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from spin_dspy.plan.fields import (
    POINTS_FORWARD,
    Copy,
    Field,
    FieldName,
    WrittenStep,
    field_of,
    keys_of,
    may_list_needs,
    names_needs,
    only_names_steps,
    plain,
    read_dependencies,
    says_more,
)
from spin_dspy.plan.references import LABEL, StepLabel, as_label, map_texts
from spin_dspy.plan.steps import JsonLayout

Row = Mapping[str, Any]

_OWN_FIELDS: tuple[FieldName, ...] = ("agent", "tool", "args", "expected_output")
_NAMING_KEYS = ("name", "taskname", "stepname", "key", "label", "title")
_BY_NAME = re.compile(r"(?P<brace>\$?\{\{? ?(?:steps\.|tasks\.)?)(?P<a>[\w-]+)|[$#](?P<b>[\w-]+)")
_LABEL = re.compile(LABEL, re.IGNORECASE)
_COUNTED_NAME = re.compile(r"#?(?:step|task|subtask|node|[ste])[ _-]?([0-9]{1,9})", re.IGNORECASE)
_LONGEST_TASK_AS_NAME = 2_000
_EMPTY: tuple[Any, ...] = (None, "", [], {})


def id_of(row: Any) -> Any:
    """The number or name that a row gives itself, if any."""
    key = keys_of(row).get("number")
    return _whole(row[key]) if key else None


def read_rows(rows: Sequence[Any], lines: Sequence[int | None] = ()) -> Copy:
    """One step for each row, in order. `lines` says where each row stands in a text."""
    rows = [row if isinstance(row, Mapping) else {} for row in rows]
    ids = [str(id_of(row)) for row in rows]
    labels = [as_label(id_) if _LABEL.fullmatch(id_) else n for n, id_ in enumerate(ids, 1)]
    # Of steps named "step_0" and "step_1", "step 1" is the second.
    counted = [int(name[1]) for name in map(_COUNTED_NAME.fullmatch, ids) if name]
    if len(set(counted)) == len(rows):
        labels = [*counted]
    reader = _RowReader(rows, labels)
    copy = reader.copy
    copy.steps = [*map(reader.step, rows, labels, lines or [None] * len(rows))]
    copy.layout = JsonLayout(keys=reader.keys)
    copy.named = any(id_ != "None" and not _LABEL.fullmatch(id_) for id_ in ids)
    copy.lists_needs = "depends_on" in reader.keys
    if "number" not in reader.keys and any(step.needs() for step in copy.steps):
        for key in copy.steps[0].extras:
            if [row.get(key) for row in rows] == list(range(len(rows))):
                message = f"the key {key!r} may number the steps; call it 'id', or leave it out"
                copy.findings.problem("KEY_UNKNOWN", message, copy.steps[0].task.line)
    return copy


class _RowReader:
    def __init__(self, rows: Sequence[Row], labels: Sequence[StepLabel]) -> None:
        self.copy, self.labels = Copy(in_rows=True), set(labels)
        self.keys: dict[Any, str] = {}  # the rows' own name for each field
        self.has_usual_key = any("depends_on" in keys_of(row) for row in rows)
        # What else a step may be called. None marks a name that two steps have.
        self.names: dict[str, StepLabel | None] = {}
        self.ids: set[str] = set()  # those of the names that are not a whole task
        for row, label in zip(rows, labels, strict=True):
            ids = [id_of(row), *(row[key] for key in row if plain(key) in _NAMING_KEYS)]
            for name in (*ids, row.get(keys_of(row).get("task", ""))):
                if not isinstance(name, str) or len(name) > _LONGEST_TASK_AS_NAME:
                    continue
                spelt = plain(name)
                if spelt and not _LABEL.fullmatch(name):
                    self.names[spelt] = label if self.names.get(spelt, label) == label else None
            self.ids.update(plain(id_) for id_ in ids if id_ is not None)

    def step(self, row: Row, label: StepLabel, line: int | None) -> WrittenStep:
        keys = keys_of(row)

        def read(key: str) -> Field:
            value = map_texts(row[key], lambda _, text: self._numbered(text, label))
            if isinstance(value, str):
                return Field(value, line)
            if isinstance(value, dict) and key == keys.get("args"):
                return Field("", line, value)
            return Field(json.dumps(value, default=str, ensure_ascii=False), line)

        has_task = "task" in keys and isinstance(row[keys["task"]], str)
        step = WrittenStep(label, Field(read(keys["task"]).text.strip() if has_task else "", line))
        for name in _OWN_FIELDS:
            if name in keys and row[keys[name]] is not None:
                step.fields[name] = read(keys[name])
        needs = [key for key in row if field_of(key) == "depends_on"]
        for key in (key for key in row if key not in (*keys.values(), *needs)):
            if self._gives_needs(key, row[key]):
                needs.append(key)
            elif self._may_shape_the_plan(key, row[key], label):
                message = (
                    f"step {label}'s key {key!r} may change the plan's shape;"
                    " write one flat list, with 'id' and 'depends_on'"
                )
                self.copy.findings.problem("KEY_UNKNOWN", message, line)
            elif row[key] not in _EMPTY:
                step.extras[str(key)] = read(key)
        entries = [entry for key in needs for entry in _entries(row[key])]
        step.fields["depends_on"] = self._dependencies(entries, line)
        if needs:
            keys.setdefault("depends_on", needs[0])
        self.keys.update(keys)
        return step

    def _gives_needs(self, key: str, value: Any) -> bool:
        """Whether a key such as `context` names steps. A number there may also be a size."""
        if plain(key) == "context" and (value == [] or str(value).isdigit()):
            return value == [] or self._label(value) in self.labels
        is_data = plain(key) == "input" and str(value).isdigit()
        return may_list_needs(key) and not is_data and bool(self._steps_in(value))

    def _may_shape_the_plan(self, key: str, value: Any, label: StepLabel) -> bool:
        """Whether a key that is not read holds steps, a second id, or links between steps."""
        if isinstance(value, list) and any("agent" in keys_of(item) for item in value):
            return True
        if field_of(key) == "number":
            return "id" in plain(key) and str(value).isdigit() and self._label(value) != label
        if inner := keys_of(value).get("depends_on"):
            return bool(self._steps_in(value[inner]))
        if self.has_usual_key:
            return False
        if names_needs(key):
            return bool(value) and self._dependencies(_entries(value), None).value != []
        if str(value).isdigit() and not re.search(POINTS_FORWARD, plain(key)):
            return False
        others = set(self._steps_in(value)) - {label}
        return bool(others) and others <= self.labels

    def _steps_in(self, value: Any) -> list[StepLabel]:
        """The steps in a value that holds nothing else."""
        entries = _entries(value)
        if all(self._label(entry) is not None or only_names_steps(str(entry)) for entry in entries):
            return self._dependencies(entries, None).value or []
        return []

    def _dependencies(self, entries: Sequence[Any], line: int | None) -> Field:
        """An entry that cannot be read is given alone, as text, for the refusal to quote."""
        labels: list[StepLabel] = []
        for entry in entries:
            label = self._label(entry)
            named = read_dependencies(str(entry)) if label is None else [label]
            if named is None or (named and label is None and says_more(str(entry), named)):
                return Field(str(entry), line)
            labels += named
        return Field(", ".join(map(str, entries)), line, list(dict.fromkeys(labels)))

    def _label(self, entry: Any) -> StepLabel | None:
        """The step that has this number or this name."""
        text = str(entry)
        return as_label(text) if _LABEL.fullmatch(text) else self.names.get(plain(text))

    def _numbered(self, text: str, label: StepLabel) -> str:
        """Turn `{{fetch.output}}` and `$fetch` into placeholders that outlive the name."""

        def replace(match: re.Match[str]) -> str:
            name = plain(match["a"] or match["b"])
            number = self.names.get(name) if name in self.ids else None
            if number in (None, label):
                return match[0]
            return f"{match['brace']}step_{number}" if match["brace"] else f"{{step_{number}}}"

        return _BY_NAME.sub(replace, text)


def _entries(value: Any) -> list[Any]:
    """Some planners write -1 where there is no dependency."""
    entries = value if isinstance(value, list | tuple | set) else [value]
    return [_whole(entry) for entry in entries if entry not in (*_EMPTY, -1, "-1")]


def _whole(value: Any) -> Any:
    """Some providers and tables turn every number into a float."""
    return int(value) if isinstance(value, float) and value.is_integer() else value
