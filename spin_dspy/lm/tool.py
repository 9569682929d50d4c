"""A tool, as the modules that choose among tools see it."""

import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import regex
from jsonschema import Draft202012Validator, ValidationError
from jsonschema.validators import extend, validator_for
from referencing import Registry

MAX_PROBLEM = 300
DEEPEST_REFERENCE = 4  # a recursive definition ends in a free value


@dataclass(frozen=True)
class Tool:
    """`call(args)` may be sync or async. A tool has side effects unless it says otherwise."""

    name: str
    description: str
    schema: Mapping[str, Any]
    call: Callable[[dict[str, Any]], Any]
    read_only: bool = False

    @property
    def arguments(self) -> Mapping[str, Any]:
        return self.schema.get("properties", {})

    @property
    def required(self) -> list[str]:
        return [name for name in self.arguments if name in self.schema.get("required", ())]

    def schema_of(self, name: str) -> Any:
        """One argument's schema, with its references filled in so that it stands alone."""
        return _inlined(self.arguments[name], self.schema.get("$defs", {}), DEEPEST_REFERENCE)

    def choices(self, name: str) -> list[Any]:
        """The values of an argument that takes one of a closed set; none for any other."""
        if not isinstance(schema := self.schema_of(name), dict):
            return []
        parts = schema.get("anyOf", [schema])
        return [value for part in parts for value in part.get("enum", ()) if value is not None]

    def takes_a_number(self, name: str) -> bool:
        schema = self.schema_of(name)
        return isinstance(schema, dict) and schema.get("type") in ("integer", "number")

    def problems(self, args: Mapping[str, Any]) -> list[str]:
        return schema_problems(self.schema, args)


def schema_problems(schema: Mapping[str, Any], args: Mapping[str, Any]) -> list[str]:
    """How arguments break a JSON Schema. An empty registry fetches no remote `$ref`."""
    checker = extend(validator_for(dict(schema), Draft202012Validator), {"pattern": _pattern})
    problems = []
    with suppress(re.error, regex.error):  # a pattern that we cannot read is the tool's to check
        for error in checker(dict(schema), registry=Registry()).iter_errors(dict(args)):
            problems.append(": ".join([*map(str, error.path), error.message[:MAX_PROBLEM]]))
    return problems


def _pattern(_checker: Any, pattern: str, value: Any, _schema: Any) -> Iterator[ValidationError]:
    r"""Schemas hold JavaScript's patterns, such as `\p{L}`, which `regex` reads and `re` cannot."""
    if isinstance(value, str) and not regex.search(pattern, value):
        yield ValidationError(f"{value!r} does not match {pattern!r}")


def _inlined(part: Any, definitions: Mapping[str, Any], depth: int) -> Any:
    if isinstance(part, list):
        return [_inlined(item, definitions, depth) for item in part]
    if not isinstance(part, Mapping):
        return part
    if isinstance(reference := part.get("$ref"), str):
        target = definitions.get(reference.rpartition("/")[2], {})
        return _inlined(target, definitions, depth - 1) if depth else {}
    return {key: _inlined(value, definitions, depth) for key, value in part.items()}
