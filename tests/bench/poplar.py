"""Time and memory from a Poplar profile to a solved split, beside PopLiner, and at ten times the variables."""

import json
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

from harness import ROOT, Measurement, argument_parser, measure, print_table, verdict
from poplar_tenfold import make_tenfold

SOLVE = ["--solve", "--mem-per-tile", 350000, "--num-ipus"]


def files(folder: Path) -> list[Path]:
    return [folder / "profile.pop", folder / "debug.cbor"]


def row(name: str, run: Measurement, target: str = "", met: bool = True) -> list[str]:
    return [
        name,
        f"{run.seconds:.2f}",
        f"{run.cpu_seconds:.2f}",
        f"{run.megabytes:.0f}",
        target and f"{target}: {verdict(met)}",
    ]


def compare_solvers(pipefit: Path, saved: Path, settings: Sequence[tuple[int, int]]) -> None:
    """Both on pipefit's stage costs."""
    rows = []
    for devices, memory in settings:
        cells: list[object] = [devices, memory]
        for solver in ("optimal", "greedy"):
            options = ["--devices", devices, "--memory", memory, "--solver", solver, "--format", "json"]
            plan = json.loads(measure([pipefit, "plan", saved, *options], repeats=1, codes=(0, 1)).stdout)
            cells.append(f"{plan['bottleneck']} in {len(plan['stages'])} stages" if plan["fits"] else "no split")
        rows.append(cells)
    print_table(["IPUs", "Bytes a tile", "Optimal: fullest tile", "Greedy: fullest tile"], rows)


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("--popliner", type=Path, help="a checkout of graphcore/popliner; its run takes minutes")
    parser.add_argument("--data", type=Path, default=ROOT / "build/bench", help="keeps the profiles (1.5 GB)")
    parser.add_argument("--no-tenfold", action="store_true")
    parser.add_argument("--repeats", type=int, default=5)
    arguments = parser.parse_args()
    pipefit, tools, repeats = arguments.pipefit, arguments.shared / "poplar", arguments.repeats
    large, tenfold = arguments.data / "poplar-bert-large", arguments.data / "poplar-tenfold"
    saved = arguments.data / "poplar-bert-large.pfit"
    if not (large / "debug.cbor").exists():
        subprocess.run([sys.executable, "-B", tools / "make_profile.py", "bert-large", large], check=True)
    subprocess.run([pipefit, "-q", "save", large, "-o", saved], check=True)

    greedy = measure([pipefit, "popliner", *files(large), *SOLVE, 2], repeats)
    optimal = measure([pipefit, "plan", large, "--devices", 2], repeats)
    loaded = measure([pipefit, "popliner", saved, "--load-from-file", *SOLVE, 2], repeats)
    planned = measure([pipefit, "plan", saved, "--devices", 2], repeats)
    if not greedy.stdout == loaded.stdout == (tools / "expected/bert-large-solve.txt").read_text():
        raise SystemExit("the split is not PopLiner's")
    from_raw = {"popliner --solve": greedy, "plan": optimal}
    rows = [
        row(f"`{name}`, raw files", run, "2 s, 400 MB", run.seconds < 2 and run.megabytes < 400)
        for name, run in from_raw.items()
    ]
    for name, run in {"popliner --solve": loaded, "plan": planned}.items():
        rows.append(row(f"`{name}`, saved profile", run, "0.3 s", run.seconds < 0.3))

    if not arguments.no_tenfold:
        if not (tenfold / "profile.pop").exists():
            make_tenfold(large, tenfold)
        commands = [["popliner", *files(tenfold), *SOLVE, 24], ["plan", tenfold, "--devices", 20]]
        for (name, base), command in zip(from_raw.items(), commands, strict=True):
            run = measure([pipefit, *command], min(repeats, 3))
            time, memory = run.seconds / base.seconds, run.megabytes / base.megabytes
            growth = f"{time:.1f} times the time, {memory:.1f} the memory; at most 12"
            rows.append(row(f"`{name}`, tenfold", run, growth, max(time, memory) <= 12))

    if arguments.popliner:
        command = [sys.executable, "-B", arguments.popliner / "popliner.py", *files(large), *SOLVE, 2]
        peer = measure(command, repeats=1, env={"PYTHONPATH": str(tools)})
        if peer.stdout != greedy.stdout:
            raise SystemExit("PopLiner found another split")
        ratio = peer.seconds / greedy.seconds
        rows.append(row("PopLiner, raw files", peer, f"{ratio:.0f} times pipefit's time; at least 100", ratio >= 100))
    print_table(["bert-large", "Seconds", "CPU seconds", "MB", "Target"], rows)
    compare_solvers(pipefit, saved, [(2, 638976), (2, 350000), (4, 200000), (8, 120000)])


if __name__ == "__main__":
    main()
