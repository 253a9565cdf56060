"""The runtime's speed beside unsplit ONNX Runtime, its resident memory, and predicted against measured memory."""

import json
import shutil
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

import mpi
import numpy as np
import onnx
import onnxruntime
from harness import argument_parser, measure, print_table, verdict

MICRO_BATCHES = 16
MIB = 2**20
INVENT = ["--random-inputs", "--random-weights"]
TIMED = {"resnet50": {"batch": 1}, "t5-small": {"batch": 1, "sequence": 64, "decoder_sequence": 64}}
SHAPES = {
    "bert-large": [{"batch": 1, "sequence": 128}, {"batch": 2, "sequence": 384}],
    "gpt2": [{"batch": 1, "sequence": 128}, {"batch": 2, "sequence": 1024}],
    "t5-small": [
        {"batch": 1, "sequence": 128, "decoder_sequence": 32},
        {"batch": 4, "sequence": 512, "decoder_sequence": 128},
    ],
    "resnet50": [{"batch": 1}, {"batch": 16}],
}


def dim_options(dimensions: dict[str, int]) -> list[str]:
    return [f"--dim={name}={size}" for name, size in dimensions.items()]


def report_of(*command: object) -> Any:
    return json.loads(measure([*command, "--format=json"], repeats=1).stdout)


def with_weights(model: Path, folder: Path) -> Path:
    """A copy of a model whose weights are absent, with random ones, so that both programs compute the same numbers."""
    random = np.random.default_rng(0)
    for weight in onnx.load(model, load_external_data=False).graph.initializer:
        if place := {entry.key: entry.value for entry in weight.external_data}:
            bound = (np.prod(weight.dims) / min(weight.dims, default=1)) ** -0.5
            values = random.uniform(*((-bound, bound) if len(weight.dims) > 1 else (0.5, 1)), weight.dims)
            (folder / place["location"]).touch()
            with open(folder / place["location"], "r+b") as file:
                file.seek(int(place.get("offset", 0)))
                file.write(values.astype(onnx.helper.tensor_dtype_to_np_dtype(weight.data_type)).tobytes())
    return Path(shutil.copy(model, folder))


def random_inputs(model: Path, dimensions: dict[str, int]) -> dict[str, np.ndarray]:
    inputs = {}
    for value in onnx.load(model, load_external_data=False).graph.input:
        tensor = value.type.tensor_type
        shape = [dim.dim_value or dimensions[dim.dim_param] for dim in tensor.shape.dim]
        values = np.random.default_rng(0).uniform(0, 9, [shape[0] * MICRO_BATCHES, *shape[1:]])
        inputs[value.name] = values.astype(onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type))
    return inputs


def unsplit_seconds(model: Path, inputs: dict[str, np.ndarray], optimize: bool) -> float:
    """Stock ONNX Runtime on one thread, with the session options that pipefit sets."""
    levels = onnxruntime.GraphOptimizationLevel
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = options.inter_op_num_threads = 1
    options.enable_cpu_mem_arena = options.enable_mem_pattern = False
    options.graph_optimization_level = levels.ORT_ENABLE_ALL if optimize else levels.ORT_DISABLE_ALL
    options.add_session_config_entry("session.disable_prepacking", "0" if optimize else "1")
    session = onnxruntime.InferenceSession(model, options)
    parts = {name: np.split(values, MICRO_BATCHES) for name, values in inputs.items()}
    start = time.perf_counter()
    for index in range(MICRO_BATCHES):
        session.run(None, {name: values[index] for name, values in parts.items()})
    return time.perf_counter() - start


def speed_rows(pipefit: Path, source: Path, dimensions: dict[str, int], folder: Path, repeats: int) -> list[list[str]]:
    model = with_weights(source, folder)
    inputs = random_inputs(model, dimensions)
    run = [pipefit, "run", model, f"--micro-batches={MICRO_BATCHES}"]
    for name, values in inputs.items():
        np.save(folder / f"{name}.npy", values)
        run.append(f"--input={name}={folder}/{name}.npy")
    timed, plan = folder / "timed.pfit", folder / "plan.json"
    measure([pipefit, "measure", model, *dim_options(dimensions), "--runs=5", "-o", timed], repeats=1)
    balanced = ["--devices=2", "--objective=time", "--granularity=op"]
    measure([pipefit, "plan", timed, *balanced, "--format=json", "-o", plan], repeats=1)

    rows = []
    for optimize in (False, True):
        command = [*run, "--optimize"] if optimize else run
        samples = []
        # In turn, so that a change in the machine's speed touches all three alike.
        for _ in range(repeats):
            one, two = report_of(*command, "--devices=1"), report_of(*command, "--plan", plan)
            samples.append((unsplit_seconds(model, inputs, optimize), one["seconds"], two["seconds"]))
        unsplit, single, piped = map(statistics.median, zip(*samples, strict=True))
        extra, gain = single / unsplit - 1, unsplit / piped
        rows.append(
            [
                source.parent.name,
                "full" if optimize else "pinned",
                f"{unsplit:.2f}",
                f"{single:.2f} ({extra:+.1%}, {verdict(extra < 0.03)})",
                f"{piped:.2f} ({gain:.2f}x, {verdict(gain >= 1.7)})",
                f"{one['stages'][0]['measured_peak'] / MIB:.0f}",
                f"{one['stages'][0]['resident_peak'] / MIB:.0f}",
            ]
        )
    return rows


def speed(pipefit: Path, corpus: Path, repeats: int) -> None:
    rows = []
    for name, dimensions in TIMED.items():
        with tempfile.TemporaryDirectory() as folder:
            rows += speed_rows(pipefit, corpus / name / "model.onnx", dimensions, Path(folder), repeats)
    seconds = ["unsplit, s", "one stage, s (under +3%)", "two stages, s (1.7x or more)"]
    print_table(["model", "optimisation", *seconds, "one stage, measured MiB", "resident peak, MiB"], rows)


def resident(pipefit: Path, corpus: Path) -> None:
    run = [pipefit, "run", corpus / "bert-large/model.onnx", "--dim=batch=1", "--dim=sequence=32", *INVENT]
    rows = []
    for ranks in (1, 2, 4):
        stages = report_of(*mpi.launcher(pipefit, ranks), *run, f"--devices={ranks}", "--micro-batches=4")["stages"]
        keys = ("measured_peak", "resident_growth", "resident_peak")
        rows.append([ranks, *(", ".join(f"{stage[key] / MIB:.0f}" for stage in stages) for key in keys)])
    print_table(["ranks of bert-large", "measured, MiB", "resident growth, MiB", "resident peak, MiB"], rows)


def prediction_row(pipefit: Path, model: Path, dimensions: dict[str, int], devices: int) -> list[object]:
    stages = report_of(pipefit, "run", model, *dim_options(dimensions), f"--devices={devices}", *INVENT)["stages"]
    return [
        model.parent.name,
        ", ".join(f"{name} {size}" for name, size in dimensions.items()),
        devices,
        ", ".join(f"{stage['measured_peak'] / MIB:.1f}" for stage in stages),
        max(abs(stage["predicted_peak"] - stage["measured_peak"]) for stage in stages),
        verdict(all(abs(stage["predicted_peak"] / stage["measured_peak"] - 1) <= 0.02 for stage in stages)),
    ]


def prediction(pipefit: Path, corpus: Path) -> None:
    rows = [
        prediction_row(pipefit, corpus / name / "model.onnx", dimensions, devices)
        for name, shapes in SHAPES.items()
        for dimensions in shapes
        for devices in (2, 4)
    ]
    print_table(["model", "dimensions", "devices", "measured, MiB", "largest error, bytes", "within 2%"], rows)


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("--only", choices=["speed", "resident", "prediction"])
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    corpus = arguments.shared / "corpus/onnx"
    if arguments.only in (None, "speed"):
        speed(arguments.pipefit, corpus, arguments.repeats)
    if arguments.only in (None, "resident"):
        resident(arguments.pipefit, corpus)
    if arguments.only in (None, "prediction"):
        prediction(arguments.pipefit, corpus)


if __name__ == "__main__":
    main()
