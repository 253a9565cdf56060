"""How long the HTML report of a large model takes to write, and to open in Chromium.

Needs `npm ci` in tests/checks/report.
"""

import json
import math
import statistics
import subprocess
import tempfile
from pathlib import Path

from harness import ROOT, argument_parser, measure, print_table, verdict

TARGET_SECONDS = 2
SIZES = ["--dim", "batch=1", "--dim", "sequence=512"]


def write_model(pipefit: Path, layers: int, path: Path) -> int:
    """Returns the number of operations."""
    shape = f"--layers {layers} --hidden 512 --heads 8 --vocabulary 32000 --causal --dynamic --no-weights"
    subprocess.run([pipefit, "-q", "example", "transformer", *shape.split(), "-o", path], check=True)
    summary = subprocess.check_output([pipefit, "summary", path, *SIZES, "--format", "json"])
    return int(json.loads(summary)["operations"])


def seconds_to_open(page: Path) -> float:
    """From the start of loading to the first frame with every section drawn, each time in a new browser."""
    command = ["node", str(ROOT / "tests/checks/report/look.js"), str(page)]
    return statistics.median(float(subprocess.check_output(command)) for _ in range(3))


def main() -> None:
    pipefit = argument_parser(__doc__).parse_args().pipefit
    rows = []
    with tempfile.TemporaryDirectory() as folder:
        model, page = Path(folder, "model.onnx"), Path(folder, "report.html")
        per_layer = write_model(pipefit, 3, model) - write_model(pipefit, 2, model)
        for wanted, devices in [(1000, 4), (100_000, 64)]:
            operations = write_model(pipefit, math.ceil(wanted / per_layer), model)
            written = measure([pipefit, "report", model, *SIZES, "--devices", devices, "-o", page], repeats=1)
            opened = seconds_to_open(page)
            size = f"{page.stat().st_size / 1e6:.1f} MB"
            met = verdict(opened < TARGET_SECONDS)
            rows.append([f"{operations:,}", devices, f"{written.seconds:.2f} s", size, f"{opened:.2f} s", met])
    print_table(["Operations", "Devices", "Written in", "Page", "Opens in", f"Under {TARGET_SECONDS} s"], rows)


if __name__ == "__main__":
    main()
