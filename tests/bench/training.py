"""The time of a training step: pipefit beside eager PyTorch on the same threads, and two stages beside one."""

import json
import statistics
import tempfile
import warnings
from collections.abc import Sequence
from pathlib import Path

import torch
from harness import argument_parser, measure, print_table, verdict
from torch_models import make_task

# name: (what it is, width, depth, batch, size)
TASKS = {
    "llama": ("Llama-like, 8 x 256, 16 x 64 tokens", 256, 8, 16, 64),
    "vit": ("ViT, 8 x 192, 16 images of 32 x 32", 192, 8, 16, 32),
    "cnn": ("ResNet, 8 x 64, 32 images of 32 x 32", 64, 8, 32, 32),
    "mlp": ("MLP, 8 x 1024, 1024 samples", 1024, 8, 1024, 0),
}
MICRO_BATCHES = 8
LEARNING_RATE = 1e-4


def step_of_pipefit(command: Sequence[object], folder: Path) -> tuple[float, list[float]]:
    """The median time from the end of one step to the end of the next, and the losses."""
    trace = folder / "trace.json"
    report = json.loads(measure([*command, "--format", "json", "--trace", trace], repeats=1).stdout)
    updates = [event for event in json.loads(trace.read_text())["traceEvents"] if event["name"] == "update"]
    ends = [(event["ts"] + event["dur"]) / 1e6 for event in updates][: len(report["losses"])]
    return statistics.median(later - earlier for earlier, later in zip(ends, ends[1:], strict=False)), report["losses"]


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("--steps", type=int, default=4, help="the first is not timed")
    parser.add_argument("--models", nargs="+", choices=TASKS, default=list(TASKS))
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    against_pytorch, by_stages = [], []
    for name in options.models:
        title, *sizes = TASKS[name]
        with tempfile.TemporaryDirectory() as scratch:
            folder = Path(scratch)
            command = [options.pipefit, "train", *make_task(name, *sizes).export(folder), "--optimizer", "adam"]
            command += ["--lr", LEARNING_RATE, "--steps", options.steps, "--micro-batches", MICRO_BATCHES]
            ours = {}
            for threads in (1, 2):
                torch.set_num_threads(threads)
                task = make_task(name, *sizes)
                expected, seconds = task.train(
                    torch.optim.Adam(task.model.parameters(), LEARNING_RATE), options.steps, MICRO_BATCHES
                )
                theirs = statistics.median(seconds[1:])
                ours[threads], losses = step_of_pipefit([*command, "--devices", 1, "--stage-threads", threads], folder)
                if any(abs(loss - other) > 1e-3 * other for loss, other in zip(losses, expected, strict=True)):
                    raise SystemExit(f"{name}: the losses {losses} are not PyTorch's {expected}")
                ratio = ours[threads] / theirs
                against_pytorch.append(
                    [title, threads, f"{ours[threads]:.3f}", f"{theirs:.3f}", f"{ratio:.2f}", verdict(ratio <= 1.2)]
                )
            two, _ = step_of_pipefit([*command, "--devices", 2, "--objective", "time"], folder)
            by_stages.append(
                [title, f"{ours[1]:.3f}", f"{two:.3f}", f"{ours[1] / two:.2f}", verdict(ours[1] / two >= 1.5)]
            )
    print_table(["model", "threads", "pipefit (s)", "PyTorch (s)", "ratio", "at most 1.2"], against_pytorch)
    print_table(["model", "one stage (s)", "two stages (s)", "speed-up", "at least 1.5"], by_stages)


if __name__ == "__main__":
    main()
