"""Reading users' files with a size limit, and writing ours atomically."""

import os
import uuid
from pathlib import Path

from spin_dspy.errors import InputError

MEGABYTE = 1_000_000


def read_text(path: Path, limit: int) -> str:
    """Return a UTF-8 file's text, or raise `InputError` with the file and the cause."""
    try:
        if path.stat().st_size > limit:
            raise InputError(f"{path}: larger than the limit of {limit / MEGABYTE:g} MB")
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise InputError(f"{path}: not UTF-8 text; save it again as UTF-8") from error
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from error


def write_text(path: Path, text: str) -> None:
    """Replace a file in one move, so that a crash leaves the old one whole."""
    temporary = path.with_name(f".{path.name}.{uuid.uuid4().hex}.tmp")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with temporary.open("w", encoding="utf-8", newline="") as file:
                file.write(text)
                file.flush()
                os.fsync(file.fileno())
            temporary.replace(path)
        finally:
            temporary.unlink(missing_ok=True)
    except OSError as error:
        raise InputError(f"{path}: cannot be written: {error.strerror}") from error


def require_writable(path: Path) -> None:
    """Refuse a place that cannot be written, before the long job whose result goes there."""
    folder = next(parent for parent in path.absolute().parents if parent.exists())
    if path.is_dir() or not folder.is_dir() or not os.access(folder, os.W_OK):
        raise InputError(f"{path}: no file can be written there")
