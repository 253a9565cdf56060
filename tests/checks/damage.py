"""Damages each input format at random, and runs pipefit on the result with caps on memory and time.

A run passes if it exits with 0 or 1, or with 2 and a message that starts with "error:". The same seed gives the same
files, and each file that fails is kept with its command. For a sanitizer build, see scripts/sanitize.
"""

import argparse
import os
import random
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from damage_samples import Sample, make_samples

ROOT = Path(__file__).resolve().parents[2]
SANITIZER_EXIT = 99


@dataclass(frozen=True)
class Limits:
    seconds: float = 20
    megabytes: int = 4096
    sanitized: bool = False  # A sanitizer reserves terabytes of addresses, so it has to apply the cap itself.


@dataclass(frozen=True)
class Failure:
    format: str
    kind: str
    command: str
    folder: Path


def run_capped(command: list[str], folder: Path, limits: Limits) -> tuple[int | None, str]:
    """The exit code, or None after a timeout, and the standard error."""
    options = (
        f"exitcode={SANITIZER_EXIT}:hard_rss_limit_mb={limits.megabytes}:max_allocation_size_mb={limits.megabytes}"
    )
    # libprotobuf is not instrumented, so it writes to parts of its containers that their inline code marked unused.
    environment = {
        **os.environ,
        "ASAN_OPTIONS": f"{options}:detect_container_overflow=0",
        "UBSAN_OPTIONS": options,
        "TSAN_OPTIONS": options,
    }
    # Time is capped on the processor, which a busy machine does not change, and ten times later on the clock.
    caps = ["prlimit", "--core=0", f"--cpu={limits.seconds:.0f}:{limits.seconds + 1:.0f}"]
    if not limits.sanitized:
        caps.append(f"--data={limits.megabytes << 20}")
    try:
        process = subprocess.run(
            [*caps, *command],
            cwd=folder,
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.PIPE,
            timeout=10 * limits.seconds,
            check=False,
        )
    except subprocess.TimeoutExpired:
        return None, ""
    return process.returncode, process.stderr.decode(errors="replace")


def fault_of(code: int | None, stderr: str) -> str | None:
    """What went wrong, without the numbers that would make two faults of one kind differ."""
    if code is None or code == -24:  # SIGXCPU
        return "over the time limit"
    error = re.search(r"^error: .*", stderr, re.MULTILINE)
    unexpected = "pipefit did not expect this" in stderr or "error: out of memory" in stderr
    if code in (0, 1) or (code == 2 and error and not unexpected):
        return None
    report = re.search(r"SUMMARY: .*|\S+ runtime error: .*|Assertion .*", stderr) or error
    return f"exit {code}: " + re.sub(r"(?<![:\w])-?\d+", "N", report[0] if report else stderr[-200:].strip())[:200]


def check_sound(program: Path, sample: Sample, limits: Limits) -> None:
    """Damage shows nothing about a command that refuses the sound file too."""
    for command in sample.commands:
        code, stderr = run_capped([str(program), *shlex.split(command)], sample.folder, limits)
        if code not in (0, 1):
            raise RuntimeError(f"{sample.name}: `{command}` fails on the undamaged input:\n{stderr}")


def damage_sample(
    program: Path, sample: Sample, seeds: range, limits: Limits, keep: Path
) -> tuple[Counter[int | None], list[Failure]]:
    """Exit codes and failures over one damaged copy for each seed."""
    codes: Counter[int | None] = Counter()
    failures = []
    for seed in seeds:
        chance = random.Random(f"{sample.name} {seed}")
        folder = keep / f"{sample.name}-{seed}"
        shutil.copytree(sample.folder, folder, dirs_exist_ok=True)
        victim = folder / chance.choice(sample.victims)
        victim.write_bytes(sample.damage(victim.read_bytes(), chance))
        command = [str(program), *shlex.split(chance.choice(sample.commands))]
        code, stderr = run_capped(command, folder, limits)
        codes[code] += 1
        if fault := fault_of(code, stderr):
            (folder / "stderr.txt").write_text(stderr)
            failures.append(Failure(sample.name, fault, shlex.join(command), folder))
        else:
            shutil.rmtree(folder)
    return codes, failures


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("formats", nargs="*", help="default: all")
    parser.add_argument("--pipefit", type=Path, default=os.environ.get("PIPEFIT", ROOT / "build/bin/pipefit"))
    parser.add_argument("--shared", type=Path, default=os.environ.get("PIPEFIT_SHARED", ROOT.parent / "shared"))
    parser.add_argument("--seed", type=int, default=0, help="the first seed")
    parser.add_argument("--runs", type=int, default=200, help="for each format")
    parser.add_argument("--seconds", type=float, default=Limits.seconds, help="of processor time, for each run")
    parser.add_argument("--megabytes", type=int, default=Limits.megabytes)
    parser.add_argument("--sanitized", action="store_true", help="the program was built with a sanitizer")
    parser.add_argument("--keep", type=Path, default=ROOT / "build/damaged", help="where failing inputs go")
    arguments = parser.parse_args()
    program = arguments.pipefit.resolve()
    limits = Limits(arguments.seconds, arguments.megabytes, arguments.sanitized)
    seeds = range(arguments.seed, arguments.seed + arguments.runs)

    failed = False
    with tempfile.TemporaryDirectory() as scratch:
        for sample in make_samples(program, arguments.shared.resolve(), Path(scratch), arguments.formats):
            check_sound(program, sample, limits)
            codes, failures = damage_sample(program, sample, seeds, limits, arguments.keep)
            print(f"{sample.name}: {codes[0] + codes[1]} read, {codes[2]} refused, {len(failures)} failed", flush=True)
            for failure in {failure.kind: failure for failure in failures}.values():
                print(f"  {failure.kind}\n    cd {failure.folder} && {failure.command}", flush=True)
                failed = True
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
