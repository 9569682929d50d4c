"""Where the paper's artifact keeps things: `trajectory/`, `plan/` and `exp/`, by arm."""

import re
from typing import NamedTuple

_ARM = re.compile(r"/(\[[^/\]]+\](Model_[^/]+))/(?:Q_[^/]+/)?([^/]+)$")
_TRAJECTORY = re.compile(r"(Q_.+)_trajectory\.json")
_EFFORT_ENDING = "_time_token.txt"


class Place(NamedTuple):
    """A file's place in the layout."""

    above: str  # the folder that holds the arms' folders
    arm: str  # such as [BASE]Model_16
    model: str
    file_name: str

    @property
    def folder(self) -> str:
        return f"{self.above}/{self.arm}"

    @property
    def already_cut(self) -> bool:
        return self.arm.upper().startswith("[SPIN")


class Companions(NamedTuple):
    """The files that belong to a trajectory. Any of them may be absent."""

    plan: str
    effort: str
    scenarios: str


def place_of(path: str) -> Place | None:
    match = _ARM.search(path) if "]Model_" in path else None
    return Place(path[: match.start()], match[1], match[2], match[3]) if match else None


def companions_of(path: str) -> Companions | None:
    place = place_of(path)
    question = _TRAJECTORY.fullmatch(place.file_name) if place else None
    if not place or not question:
        return None
    root = place.above.rpartition("/")[0]
    stem = f"{place.arm}/{place.model}_{question[1]}"
    return Companions(
        f"{root}/plan/{stem}_plan.txt",
        f"{root}/exp/{stem}{_EFFORT_ENDING}",
        f"{root}/all_utterance.jsonl",
    )


def is_effort_file(path: str) -> bool:
    return path.endswith(_EFFORT_ENDING)
