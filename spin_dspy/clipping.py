"""Shortening text that is too long for a prompt, a record or a terminal."""


def clip(text: str, length: int) -> str:
    """The start of the text, as one line of at most `length` characters."""
    # Lone surrogates, which JSON logs can hold, cannot be sent to a model.
    line = " ".join(text[: 10 * length].encode(errors="replace").decode().split())
    return line if len(line) <= length else line[: length - 1] + "…"


def clip_middle(text: str, length: int) -> str:
    """Both ends of the text on one line, for outputs whose conclusion comes last."""
    line = " ".join(text.split())
    if len(line) <= length:
        return line
    tail = length // 3
    return f"{line[: length - tail]} [...] {line[len(line) - tail :]}"


def clip_with_note(text: str, length: int) -> str:
    """The start of the text as it was written, with a note of its whole length."""
    if len(text) <= length:
        return text
    return f"{text[:length]} [cut: {len(text):,} characters in all]"
