"""CPU time and memory of reading logs, against `json.load` on the same files.

    python benchmarks/reading.py [--runs 10000 100000] [--chats] [--compile] [--shared ../shared]

Each measurement runs in a process of its own, so that its peak memory is its own.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

from generated_logs import write_chats, write_files, write_lines

METHODS = ("read_logs", "json_kept", "json_dropped")


def plain_json(paths: Sequence[str]) -> Iterator[object]:
    """The baseline: find the same files, and decode them with the standard library."""
    for path in paths:
        found = [os.path.join(top, name) for top, _, names in os.walk(path) for name in names]
        for name in found or [path]:
            with open(name, encoding="utf-8") as file:
                if name.endswith(".jsonl"):
                    yield from map(json.loads, file)
                elif name.endswith(".json"):
                    yield json.load(file)


def time_method(method: str, folder: str, *outcomes: str) -> float:
    from spin_dspy.data.logs import read_logs

    started = time.process_time()
    result: object
    if method == "read_logs":
        result = read_logs(folder, outcomes)
    elif method == "json_kept":
        result = list(plain_json([folder, *outcomes]))
    else:
        result = sum(1 for _ in plain_json([folder, *outcomes]))
    seconds = time.process_time() - started
    del result  # freeing it is not part of reading
    return seconds


def in_process(arguments: Sequence[object], folder: Path) -> tuple[str, float]:
    """Run Python, and return what it printed and its peak memory in MB."""
    command = [sys.executable, *map(str, arguments)]
    environment = os.environ | {"MLFLOW_TRACKING_URI": f"sqlite:///{folder}/mlflow.db"}
    with subprocess.Popen(
        command, cwd=folder, env=environment, stdout=subprocess.PIPE, text=True
    ) as process:
        assert process.stdout is not None
        printed = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"failed: {' '.join(command)}")
    return printed, usage.ru_maxrss / (1e6 if sys.platform == "darwin" else 1e3)


def compare(title: str, paths: Sequence[Path], repeats: int, scratch: Path) -> None:
    seconds: dict[str, list[float]] = {method: [] for method in METHODS}
    peaks = {}
    for _ in range(repeats):
        for method in METHODS:
            arguments = [Path(__file__).resolve(), "--time", method, *paths]
            printed, peaks[method] = in_process(arguments, scratch)
            seconds[method].append(float(printed))
    ours, kept, dropped = (min(seconds[method]) for method in METHODS)
    print(
        f"{title}: read_logs {ours:.2f} s, {peaks['read_logs']:.0f} MB; "
        f"{ours / kept:.2f}x json.load ({kept:.2f} s, {peaks['json_kept']:.0f} MB); "
        f"{ours / dropped:.2f}x json.load keeping nothing ({dropped:.2f} s)",
        flush=True,
    )


def time_compile(title: str, logs: Path, scratch: Path) -> None:
    started = time.perf_counter()
    command = ["-m", "spin_dspy", "compile", logs, "--optimizer", "gate", "--out", "spin.json"]
    _, peak = in_process(command, scratch)
    print(f"{title}: compile {time.perf_counter() - started:.0f} s, {peak:.0f} MB", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description="Time reading logs against json.load.")
    parser.add_argument("--runs", type=int, nargs="*", default=[10_000, 100_000])
    parser.add_argument("--repeats", type=int, default=3, help="the quickest one counts")
    parser.add_argument("--chats", action="store_true", help="time chat logs only")
    parser.add_argument("--compile", action="store_true", help="also time compiling the gate")
    parser.add_argument("--shared", type=Path, default=Path("../shared"))
    parser.add_argument("--time", nargs="+", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.time:
        print(time_method(*options.time))
        return
    for count in options.runs:
        with tempfile.TemporaryDirectory() as name:
            scratch = Path(name)
            files, lines, labels = scratch / "files", scratch / "lines", scratch / "labels.jsonl"
            write_chats(chats := scratch / "chats", count)
            title = f"{count:,} synthetic runs"
            compare(f"{title}, chats", [chats], options.repeats, scratch)
            if options.chats:
                continue
            write_files(files, labels, count)
            write_lines(lines, count)
            compare(f"{title}, a file each", [files], options.repeats, scratch)
            compare(
                f"{title}, a file each, and outcomes", [files, labels], options.repeats, scratch
            )
            compare(f"{title}, JSON Lines", [lines], options.repeats, scratch)
            if options.compile:
                time_compile(title, lines, scratch)
    if options.chats:
        return
    real = options.shared.resolve() / "assetopsbench" / "trajectory"
    if not real.is_dir():
        print(f"real logs: skipped, since {options.shared} does not hold them")
        return
    with tempfile.TemporaryDirectory() as name:
        compare("the paper's trajectories", [real], options.repeats, Path(name))


if __name__ == "__main__":
    main()
