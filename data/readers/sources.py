"""Finding files and tables of logs, and decoding each kind into records, within limits."""

import codecs
import gzip
import os
import re
import zlib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from io import BufferedIOBase, BufferedReader, BytesIO
from itertools import groupby
from pathlib import Path
from typing import Any

from pydantic_core import from_json

from spin_dspy.data.readers import objects
from spin_dspy.data.readers.records import Location, Record, Unreadable
from spin_dspy.errors import InputError
from spin_dspy.files import MEGABYTE

MAX_DOCUMENT = 500 * MEGABYTE
MAX_LINE = 100 * MEGABYTE  # JSON Lines are streamed, so such a file has no limit of its own
MAX_TEXT_FILE = 10 * MEGABYTE

_TEXT_KINDS = (".json", ".jsonl", ".ndjson", ".txt")
_NOT_UTF8 = "not UTF-8 text; save it again as UTF-8"
_LIST_OR_INDENTED = re.compile(rb"\s*(\[\s*\{|\{\r?\n)")
_TWO_RECORDS = re.compile(rb"\s*[{\[].*[}\]]\s*\n\s*[{\[]")  # which no one JSON value starts with

Rows = Iterable[tuple[int | None, object]]
"""Decoded records, each with its line or position. A bad row comes as its `Unreadable`."""


@dataclass(frozen=True)
class Named:
    """Logs in memory, with the name that messages and figures by source give them."""

    name: str
    logs: Any


def sources_in(
    given: Any, visited: set[str], ignored: list[str], name: str = "dataset"
) -> Iterator[tuple[Location, Rows]]:
    """Yield each file, table and stretch of records. Lists may be nested, or be generators.

    Files in `visited` are passed over, and those of types that are never logs go in `ignored`.
    """
    if isinstance(given, str | os.PathLike):
        yield from _files_in(given, visited, ignored)
    elif isinstance(given, Named):
        yield from sources_in(given.logs, visited, ignored, given.name)
    elif objects.is_table(given) and isinstance(given, Mapping):
        for part, dataset in given.items():
            yield from sources_in(dataset, visited, ignored, f"{name}/{part}")
    elif objects.is_table(given):
        yield Location(name, name, in_table=True), enumerate(objects.table_rows(given), 1)
    elif objects.is_record(given):
        yield Location(name, name), [(1, objects.as_record(given))]
    elif not isinstance(given, Iterable) or isinstance(given, bytes):
        raise InputError(f"logs must be paths, tables, traces or runs, not {type(given).__name__}")
    else:
        stretches = groupby(enumerate(given, 1), lambda item: objects.is_record(item[1]))
        for are_records, listed in stretches:
            if are_records:
                yield Location(name, name), ((n, objects.as_record(record)) for n, record in listed)
                continue
            for position, source in listed:
                suffix = str(position) if position > 1 else ""
                if isinstance(source, list | tuple):
                    suffix = f"/{position}"
                yield from sources_in(source, visited, ignored, name + suffix)


def _files_in(
    given: str | os.PathLike[str], visited: set[str], ignored: list[str]
) -> Iterator[tuple[Location, Rows]]:
    if not os.path.exists(given):
        raise InputError(f"{given}: no such file or folder")
    root, typed = Path(os.path.abspath(given)).as_posix(), Path(given).as_posix()
    for path in _walk(root, visited) if os.path.isdir(root) else [root]:
        shown = typed + path[len(root) :].rstrip("/")
        if path != root and not _is_log(path):
            ignored.append(shown)
        elif path not in visited:
            visited.add(path)
            yield Location(path.rstrip("/"), shown, _is_table(path)), _rows(path)


def _walk(folder: str, visited: set[str]) -> Iterator[str]:
    """Yield a folder's files in depth and in order, but for the hidden ones.

    A saved Hugging Face dataset is yielded as one, with a closing slash. So is a folder that
    cannot be listed, so that reading it reports the cause.
    """
    real = os.path.realpath(folder)
    if real in visited:
        return
    visited.add(real)
    try:
        is_folder = {entry.name: entry.is_dir() for entry in os.scandir(folder)}
    except OSError:
        is_folder = None
    if is_folder is None or is_folder.keys() >= {"dataset_info.json", "state.json"}:
        yield folder + "/"
        return
    for name in sorted(is_folder):
        if not name.startswith(".") and name != "dataset_dict.json":
            path = f"{folder}/{name}"
            yield from _walk(path, visited) if is_folder[name] else [path]


def _is_table(path: str) -> bool:
    return path.lower().endswith((".parquet", "/"))


def _is_log(path: str) -> bool:
    return _is_table(path) or path.lower().removesuffix(".gz").endswith(_TEXT_KINDS)


def _rows(path: str) -> Rows:
    kind = path.lower().removesuffix(".gz").rpartition(".")[2]
    if not _is_log(path):
        raise Unreadable("not a .json, .jsonl, .parquet or .txt file")
    if path.endswith("/"):
        yield from enumerate(objects.saved_dataset_rows(path), 1)
    elif kind == "txt":
        yield None, text_record(path)
    else:
        with _opened(path) as file:
            if kind == "parquet":
                yield from enumerate(objects.parquet_rows(file), 1)
            elif kind == "json" or _LIST_OR_INDENTED.match(file.peek(100)):
                yield from _document_rows(_read_whole(file, MAX_DOCUMENT))
            else:
                yield from _line_rows(file)


def text_record(path: str) -> Record:
    with _opened(path) as file:
        return {"text_file": path, "content": _as_text(_read_whole(file, MAX_TEXT_FILE))}


def _document_rows(data: bytes) -> Rows:
    """A JSON file holds one record or a list. `Dataset.to_json` writes lines under any name."""
    if _TWO_RECORDS.match(data):
        return _line_rows(BytesIO(data))
    document = decode(data)
    return enumerate(document, 1) if isinstance(document, list) else [(None, document)]


def _line_rows(file: BufferedIOBase) -> Rows:
    for number, line in enumerate(iter(lambda: file.readline(MAX_LINE + 1), b""), 1):
        if len(line) > MAX_LINE:
            raise Unreadable(f"line {number} is {_too_large(MAX_LINE)}")
        line = line.removeprefix(codecs.BOM_UTF8)  # as in files that were joined
        try:
            if line.strip():
                yield number, decode(line)
        except Unreadable as error:
            yield number, error


def _read_whole(file: BufferedIOBase, limit: int) -> bytes:
    data = bytearray()
    while block := file.read(MEGABYTE):
        data += block
        if len(data) > limit:
            raise Unreadable(_too_large(limit))
    return bytes(data)


@contextmanager
def _opened(path: str) -> Iterator[BufferedReader | gzip.GzipFile]:
    """Open a file, unpacked and past any byte order mark."""
    if os.path.exists(path) and not os.path.isfile(path):
        raise Unreadable("not a regular file")  # opening a pipe could wait for ever
    try:
        with gzip.open(path) if path.lower().endswith(".gz") else open(path, "rb") as file:
            start = file.peek(4)[:4]
            if not start:
                raise Unreadable("the file is empty")
            if b"\0" in start:  # UTF-16 and UTF-32 put one beside each ASCII character
                raise Unreadable(_NOT_UTF8)
            if start.startswith(codecs.BOM_UTF8):
                file.read(len(codecs.BOM_UTF8))
            yield file
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise Unreadable(f"not a whole gzip file: {error}") from error


def decode(data: bytes) -> object:
    """This parser takes the NaN that Python's writes, and stops at 200 levels of nesting."""
    try:
        return from_json(data, cache_strings="keys")
    except ValueError as error:
        if "recursion limit" in str(error):
            raise Unreadable("nested more deeply than the limit of 200 levels") from error
        cause = f"not valid JSON: {error}" if _as_text(data).strip() else "the file is empty"
        raise Unreadable(cause) from error


def _as_text(data: bytes) -> str:
    try:
        return data.decode()
    except UnicodeDecodeError as error:
        raise Unreadable(_NOT_UTF8) from error


def _too_large(limit: int) -> str:
    return f"larger than the limit of {limit / MEGABYTE:g} MB"
