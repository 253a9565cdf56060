"""What the benchmarks share: common arguments, timing a whole process, and printing a table."""

import argparse
import os
import statistics
import subprocess
import tempfile
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]


@dataclass(frozen=True)
class Measurement:
    seconds: float
    cpu_seconds: float
    megabytes: float  # Peak resident size.
    stdout: str


def argument_parser(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--pipefit", type=Path, default=os.environ.get("PIPEFIT", ROOT / "build/bin/pipefit"))
    parser.add_argument("--shared", type=Path, default=os.environ.get("PIPEFIT_SHARED", ROOT.parent / "shared"))
    return parser


def measure_once(command: Sequence[object], env: Mapping[str, str] | None, codes: Sequence[int]) -> Measurement:
    # A child inherits the peak resident size of its parent, so a small parent (GNU time) has to start it.
    with tempfile.NamedTemporaryFile("r") as usage:
        timed = ["time", "--format=%U %S %M", f"--output={usage.name}", *map(str, command)]
        start = time.perf_counter()
        process = subprocess.run(timed, capture_output=True, text=True, env={**os.environ, **(env or {})}, check=False)
        seconds = time.perf_counter() - start
        if process.returncode not in codes:
            raise SystemExit(f"{' '.join(timed[3:])} exited with {process.returncode}:\n{process.stderr}")
        user, system, kibibytes = map(float, usage.read().splitlines()[-1].split())
    return Measurement(seconds, user + system, kibibytes * 1024 / 1e6, process.stdout)


def measure(
    command: Sequence[object], repeats: int = 5, env: Mapping[str, str] | None = None, codes: Sequence[int] = (0,)
) -> Measurement:
    """The median time and the largest resident size of `repeats` runs."""
    runs = [measure_once(command, env, codes) for _ in range(repeats)]
    return Measurement(
        statistics.median(run.seconds for run in runs),
        statistics.median(run.cpu_seconds for run in runs),
        max(run.megabytes for run in runs),
        runs[-1].stdout,
    )


def verdict(met: bool) -> str:
    return "met" if met else "MISSED"


def print_table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    """Prints Markdown, ready for the docs."""
    for row in [header, ["---"] * len(header), *rows]:
        print("| " + " | ".join(map(str, row)) + " |")
    print(flush=True)
