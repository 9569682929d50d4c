"""Finding log files, and decoding each kind into records, within limits."""

import codecs
import os
import re
import stat
from collections.abc import Iterator

from pydantic_core import from_json

from spin_dspy.data.readers import objects
from spin_dspy.data.readers.found import Record, Unreadable, first_of
from spin_dspy.files import MEGABYTE

MAX_DOCUMENT = 500 * MEGABYTE
MAX_LINE = 100 * MEGABYTE  # JSON Lines are streamed, so such a file has no limit of its own
MAX_TEXT_FILE = 10 * MEGABYTE

_DOCUMENT_START = re.compile(rb"\s*(\[\s*\{|\{\r?\n)")

Rows = Iterator[tuple[int | None, object]]
"""Decoded records, each with its line or position. A bad row comes as its `Unreadable`."""


def walk(folder: str, visited: set[str]) -> Iterator[str]:
    """Yield a folder's files in depth, in order, and each saved Hugging Face dataset as one.

    Hidden files and folders are left out. A folder that cannot be listed is yielded itself, so
    that reading it reports the cause.
    """
    real = os.path.realpath(folder)
    if real in visited:
        return
    visited.add(real)
    try:
        with os.scandir(folder) as listing:
            is_folder = {entry.name: entry.is_dir() for entry in listing}
    except OSError:
        yield folder + "/"
        return
    if "dataset_info.json" in is_folder and "state.json" in is_folder:
        yield folder + "/"
        return
    for name in sorted(is_folder):
        if name.startswith(".") or name == "dataset_dict.json":
            continue
        if is_folder[name]:
            yield from walk(f"{folder}/{name}", visited)
        else:
            yield f"{folder}/{name}"


def is_table(path: str) -> bool:
    return path.lower().endswith((".parquet", "/"))


def is_log(path: str) -> bool:
    return is_table(path) or path.lower().endswith((".json", ".jsonl", ".ndjson", ".txt"))


def rows(path: str) -> Rows:
    kind = path.rpartition(".")[2].lower()
    if not is_log(path):
        raise Unreadable("not a .json, .jsonl, .parquet or .txt file")
    if path.endswith("/"):
        yield from enumerate(objects.saved_dataset_rows(path), 1)
    elif kind == "parquet":
        _check_regular(path)
        yield from enumerate(objects.parquet_rows(path), 1)
    elif kind == "txt":
        yield None, text_record(path)
    elif kind == "json" or _is_one_document(path):
        yield from _json_rows(path)
    else:
        yield from _line_rows(path)


def text_record(path: str) -> Record:
    return {"text_file": path, "content": _as_text(_read_bytes(path, MAX_TEXT_FILE))}


def _json_rows(path: str) -> Rows:
    """A JSON file holds one record, a list of them, or an object around such a list."""
    data = _read_bytes(path, MAX_DOCUMENT)
    try:
        document = decode(data)
    except Unreadable as error:
        if "trailing characters" not in str(error) or not _starts_with_a_record(data):
            raise
        return _line_rows(path)  # `Dataset.to_json` writes JSON Lines under any name
    if isinstance(document, dict) and {"question", "query", "trajectory"}.isdisjoint(document):
        listed = first_of(document, ("results", "runs", "traces"))
        document = listed if isinstance(listed, list) else document
    return enumerate(document, 1) if isinstance(document, list) else iter([(None, document)])


def _line_rows(path: str) -> Rows:
    if not _check_regular(path):
        raise Unreadable("the file is empty")
    with open(path, "rb", buffering=MEGABYTE) as file:
        for number, line in enumerate(iter(lambda: file.readline(MAX_LINE + 1), b""), 1):
            if len(line) > MAX_LINE:
                raise Unreadable(f"line {number} is {_too_large(MAX_LINE)}")
            line = line.removeprefix(codecs.BOM_UTF8)
            if not line or line.isspace():
                continue
            try:
                yield number, decode(line)
            except Unreadable as error:
                yield number, error


def _is_one_document(path: str) -> bool:
    """Whether a file named as JSON Lines starts as a list, or an indented object, does."""
    _check_regular(path)
    with open(path, "rb") as file:
        return bool(_DOCUMENT_START.match(file.read(100).removeprefix(codecs.BOM_UTF8)))


def _read_bytes(path: str, limit: int) -> bytes:
    if _check_regular(path) > limit:
        raise Unreadable(_too_large(limit))
    with open(path, "rb") as file:
        return file.read().removeprefix(codecs.BOM_UTF8)


def decode(data: bytes) -> object:
    """This parser takes the NaN that Python's writes, and stops at 200 levels of nesting."""
    try:
        return from_json(data, cache_strings="keys")
    except ValueError as error:
        if not data.strip():
            raise Unreadable("the file is empty") from error
        if "recursion limit" in str(error):
            raise Unreadable("nested more deeply than the limit of 200 levels") from error
        _as_text(data)
        raise Unreadable(f"not valid JSON: {error}") from error


def _as_text(data: bytes) -> str:
    try:
        return data.decode()
    except UnicodeDecodeError as error:
        raise Unreadable("not UTF-8 text; save it again as UTF-8") from error


def _starts_with_a_record(data: bytes) -> bool:
    first_line = data.lstrip().partition(b"\n")[0].rstrip()
    return first_line.startswith((b"{", b"[")) and first_line.endswith((b"}", b"]"))


def _check_regular(path: str) -> int:
    """Return the size. Opening a pipe or a device could wait for ever."""
    status = os.stat(path)
    if not stat.S_ISREG(status.st_mode):
        raise Unreadable("not a regular file")
    return status.st_size


def _too_large(limit: int) -> str:
    return f"larger than the limit of {limit / MEGABYTE:g} MB"
