"""The running copy of this package as a wheel, so that a model can be installed anywhere.

Naming it in a model's requirements would fetch whatever a stranger has put on PyPI. The wheel also
keeps a program with the gate weights that it was calibrated on.
"""

import base64
import hashlib
from collections.abc import Collection, Iterator
from importlib import import_module
from importlib.metadata import distribution, distributions
from pathlib import Path
from zipfile import ZipFile

from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name

DISTRIBUTION = "spin-dspy"
# In a checkout, the last three lie beside the first.
PACKAGES = ("spin_dspy", "spin_dspy.data", "spin_dspy.optimizers", "spin_dspy.signatures")
TRAINING_PLANS = "spin_dspy/data/plans"  # large, and no call reads them
TAG = "py3-none-any"
WHEEL = f"Wheel-Version: 1.0\nGenerator: {DISTRIBUTION}\nRoot-Is-Purelib: true\nTag: {TAG}\n"


def write_wheel(folder: Path) -> Path:
    installed = distribution(DISTRIBUTION)
    stem = f"spin_dspy-{installed.version}"
    metadata = ["Metadata-Version: 2.1", f"Name: {DISTRIBUTION}", f"Version: {installed.version}"]
    metadata += [f"Requires-Dist: {requirement}" for requirement in _requirements(())]
    contents = {name: file.read_bytes() for name, file in dict(_files()).items()}
    contents[f"{stem}.dist-info/METADATA"] = "".join(f"{line}\n" for line in metadata).encode()
    contents[f"{stem}.dist-info/WHEEL"] = WHEEL.encode()
    record = f"{stem}.dist-info/RECORD"
    lines = [f"{name},sha256={_digest(data)},{len(data)}\n" for name, data in contents.items()]
    contents[record] = "".join([*lines, f"{record},,\n"]).encode()
    # Not compressed: most of it is weights, which shrink little and slowly.
    with ZipFile(path := folder / f"{stem}-{TAG}.whl", "w") as wheel:
        for name, data in contents.items():
            wheel.writestr(name, data)
    return path


def _digest(data: bytes) -> str:
    return base64.urlsafe_b64encode(hashlib.sha256(data).digest()).decode().rstrip("=")


def pinned_requirements(extras: Collection[str]) -> list[str]:
    """The package's direct dependencies, at the versions that are installed here."""
    found = reversed([*distributions()])  # the first on the path is the one in use
    versions = {canonicalize_name(each.name): each.version for each in found if each.name}
    pins = []
    for requirement in _requirements(extras):
        version = versions.get(canonicalize_name(requirement.name))
        requirement.marker = None
        if version:
            requirement.specifier = SpecifierSet(f"=={version.partition('+')[0]}")
        pins.append(str(requirement))
    return pins


def _requirements(extras: Collection[str]) -> Iterator[Requirement]:
    for requirement in map(Requirement, distribution(DISTRIBUTION).requires or ()):
        marker = requirement.marker
        if not marker or any(marker.evaluate({"extra": extra}) for extra in ("", *extras)):
            yield requirement


def _files() -> Iterator[tuple[str, Path]]:
    for package in PACKAGES:
        yield from _files_in(Path(import_module(package).__path__[0]), package.replace(".", "/"))


def _files_in(folder: Path, prefix: str) -> Iterator[tuple[str, Path]]:
    for path in sorted(folder.iterdir()):
        name = f"{prefix}/{path.name}"
        if path.name.startswith(".") or path.name == "__pycache__" or name == TRAINING_PLANS:
            continue
        yield from _files_in(path, name) if path.is_dir() else [(name, path)]
