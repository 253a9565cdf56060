"""Times the sixteen placement workloads, beside the authors' program if --peer gives its path.

Targets: the optimum of each in under 5 s, and 20 times faster than the peer wherever that takes over a second.
"""

import json
import math
from pathlib import Path

from harness import argument_parser, measure, print_table, verdict

SECONDS_ALLOWED = 5
SPEED_UP_WANTED = 20
SLOWEST_PEER_SECONDS = 600  # It needs over 20 minutes and 13 GB for InceptionV3.


def compare_with_peer(peer: Path, workload: Path, load: float, cpu_seconds: float) -> list[str]:
    """CPU times are compared, as the peer has one thread."""
    theirs = measure(["sh", "-c", 'exec "$0" < "$1"', peer.resolve(), workload], repeats=1)
    same_load = math.isclose(json.loads(theirs.stdout)["maxLoad"], load, rel_tol=1e-9)
    speed_up = theirs.cpu_seconds / max(cpu_seconds, 0.01)  # The clock's resolution.
    met = same_load and (theirs.cpu_seconds <= 1 or speed_up >= SPEED_UP_WANTED)
    return [f"{theirs.cpu_seconds:.2f}", f"{speed_up:.0f}", verdict(met)]


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("--peer", type=Path, help="throughput-dp of msr-fiddle/dnn-partitioning; adds two minutes")
    arguments = parser.parse_args()
    folder = arguments.shared / "corpus/placement"
    rows = []
    for name, known in json.loads((folder / "optima.json").read_text()).items():
        workload = folder / f"{name}.json"
        ours = measure([arguments.pipefit, "plan", workload, "--objective", "time", "--format", "json"], repeats=3)
        plan = json.loads(ours.stdout)
        reached = plan["optimal"] and math.isclose(plan["bottleneck"], known["max_load"], rel_tol=1e-9)
        row = [name, f"{plan['bottleneck']:.4f}", f"{ours.seconds:.3f}", f"{ours.cpu_seconds:.2f}"]
        row.append(verdict(reached and ours.seconds < SECONDS_ALLOWED))
        if arguments.peer and known["authors_seconds"] < SLOWEST_PEER_SECONDS:
            row += compare_with_peer(arguments.peer, workload, plan["bottleneck"], ours.cpu_seconds)
        elif arguments.peer:
            row += ["not run", "", ""]
        rows.append(row)
    header = ["Workload", "Largest load", "Seconds", "CPU seconds", "Optimal in 5 s"]
    print_table(header + (["Peer's CPU seconds", "Times faster", "Target"] if arguments.peer else []), rows)


if __name__ == "__main__":
    main()
