"""Speed and memory of `pipefit summary` on HLO text of 10 and 100 MB, made from the corpus's training step."""

import itertools
import json
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path

import harness

LEAST_MEGABYTES_PER_SECOND = 100
MOST_MEMORY_PER_BYTE = 5
MOST_GROWTH = 1.25  # Of the time for each byte, at ten times the size.
COPY = "\0"  # Stands for a copy's number.


def numbered(text: str, copy: int, parameters: int = 0) -> str:
    if parameters:
        text = re.sub(r" parameter\((\d+)", lambda found: f" parameter({int(found[1]) + copy * parameters}", text)
    return text.replace(COPY, str(copy + 1))


def deepened(module: str, copies: int) -> Iterator[str]:
    """The step of a model `copies` times as deep: all the forward passes, then the backward passes in reverse."""
    module = re.sub(r"%[\w.-]+", rf"\g<0>.c{COPY}", module).replace("layers_", f"layers_{COPY}")
    header, tables, computations, entry = re.split(r"(?=\n\nFileNames)|(?<=\n\n\n)(?=%)|^ENTRY.*\n", module, flags=re.M)
    parameters = entry.count(" parameter(")
    body, root = entry.split("  ROOT ")
    turn = body.index("\n", body.rindex("/jvp(Transformer)/head/")) + 1
    shapes, results = re.findall(r"= \((.*)\) tuple\((.*)\)", root)[0]
    outputs = results.count("%")
    donations = (
        f"{{{int(output) + copy * outputs}}}: ({int(parameter) + copy * parameters}, {{}}, may-alias)"
        for copy in range(copies)
        for output, parameter in re.findall(r"\{(\d+)\}: \((\d+),", header)
    )
    yield f"HloModule deep, is_scheduled=true, input_output_alias={{ {', '.join(donations)} }}{tables}"
    yield from (numbered(computations, copy) for copy in range(copies))
    yield "ENTRY %main {\n"
    yield from (numbered(body[:turn], copy, parameters) for copy in range(copies))
    yield from (numbered(body[turn:], copy, parameters) for copy in reversed(range(copies)))
    all_results = ", ".join(numbered(results, copy) for copy in range(copies))
    yield f"  ROOT %all = ({', '.join([shapes] * copies)}) tuple({all_results})\n}}\n"


def repeated_assignment(assignment: str, copies: int) -> Iterator[str]:
    allocations, total = re.findall(r":\n(.*)\nTotal bytes used: (\d+)", assignment, flags=re.S)[0]
    allocations = re.sub(r"value: <\d+ [\w.-]+", rf"\g<0>.c{COPY}", allocations).replace("layers_", f"layers_{COPY}")
    yield "BufferAssignment:\n"
    yield from (numbered(allocations, copy) for copy in range(copies))
    yield f"\nTotal bytes used: {int(total) * copies}\n"


def write(path: Path, parts: Iterator[str]) -> None:
    with path.open("w") as file:
        file.writelines(parts)


def main() -> None:
    parser = harness.argument_parser(__doc__)
    parser.add_argument("--keep", type=Path, help="a folder in which to leave the inputs")
    arguments = parser.parse_args()
    dump = arguments.shared / "corpus/xla/transformer-train/dump"
    module, assignment = (next(dump.glob(name)).read_text() for name in ("*optimizations.txt", "*assignment.txt"))
    rows = []
    seconds_per_byte: dict[bool, float] = {}
    with tempfile.TemporaryDirectory() as temporary:
        for assigned, copies in itertools.product((True, False), (10, 100)):
            path = (arguments.keep or Path(temporary)) / f"{'assigned' if assigned else 'alone'}-{copies}.txt"
            write(path, deepened(module, copies))
            if assigned:
                write(path.with_stem(f"{path.stem}-buffer-assignment"), repeated_assignment(assignment, copies))
            run = harness.measure([arguments.pipefit, "summary", path, "--format=json"])
            assert json.loads(run.stdout)["origin"] == ("compiler" if assigned else "estimated")
            megabytes = path.stat().st_size / 1e6
            speed, memory = megabytes / run.seconds, run.megabytes / megabytes
            growth = 1 / speed / seconds_per_byte.setdefault(assigned, 1 / speed)
            rows.append(
                [
                    f"{megabytes:.0f} MB, {'with its assignment' if assigned else 'alone'}",
                    f"{run.seconds:.2f} ({run.cpu_seconds:.2f})",
                    f"{speed:.0f}: {harness.verdict(speed >= LEAST_MEGABYTES_PER_SECOND)}",
                    f"{memory:.1f}: {harness.verdict(memory < MOST_MEMORY_PER_BYTE)}",
                    f"{growth:.2f}: {harness.verdict(growth <= MOST_GROWTH)}" if copies == 100 else "",
                ]
            )
    harness.print_table(["HLO text", "Seconds (CPU)", "MB/s", "Memory / text", "Growth of time per byte"], rows)


if __name__ == "__main__":
    main()
