"""Runs the model tests that ship with the onnx package through summary, split and run, and counts the outcomes.

A test that stock ONNX Runtime runs must give the expected outputs, both from `pipefit run` and from the stage files in
stock ONNX Runtime, or be refused with a message. Where stock ONNX Runtime misses them, pipefit must agree with it. Any
other test must only not crash pipefit.
"""

import collections
import json
import re
import subprocess
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
from harness import argument_parser, print_table
from onnx import numpy_helper

DATA = Path(onnx.__file__).parent / "backend/test/data"
EXPECTED, REFUSED, UNSUPPORTED, FAILED = "expected output", "refused", "not run by ONNX Runtime", "FAILED"
AS_STOCK = "same miss as ONNX Runtime"
Values = dict[str, Any]


@dataclass(frozen=True)
class Case:
    group: str
    name: str
    model: Path


@dataclass(frozen=True)
class Outcome:
    kind: str
    detail: str = ""
    stages: int = 0
    unknown_rank: bool = False


class Refusal(Exception):
    pass


def all_cases() -> Iterator[Case]:
    for model in sorted(DATA.glob("light/*.onnx")):
        yield Case("light", model.stem, model)
    for model in sorted(DATA.glob("*/*/model.onnx")):
        yield Case(model.parent.parent.name, model.parent.name, model)


def read_value(path: Path, declared: onnx.ValueInfoProto) -> Any:
    if declared.type.HasField("sequence_type"):
        return numpy_helper.to_list(onnx.SequenceProto.FromString(path.read_bytes()))
    if declared.type.HasField("optional_type"):
        return numpy_helper.to_optional(onnx.OptionalProto.FromString(path.read_bytes()))
    return numpy_helper.to_array(onnx.load_tensor(path))


def test_data(case: Case, graph: onnx.GraphProto) -> tuple[Values, Values]:
    stored = {tensor.name for tensor in graph.initializer}
    fed = [value for value in graph.input if value.name not in stored]
    if case.group == "light":
        # As ONNX's own runner does: a ramp from 0 to 1.
        shape = [dim.dim_value or 1 for dim in fed[0].type.tensor_type.shape.dim]
        ramp = (np.arange(np.prod(shape)).reshape(shape) / np.prod(shape)).astype(np.float32)
        expected = read_value(case.model.with_name(f"{case.name}_output_0.pb"), graph.output[0])
        return {fed[0].name: ramp}, {graph.output[0].name: expected}
    folder = case.model.parent / "test_data_set_0"
    inputs = {value.name: read_value(folder / f"input_{i}.pb", value) for i, value in enumerate(fed)}
    return inputs, {value.name: read_value(folder / f"output_{i}.pb", value) for i, value in enumerate(graph.output)}


def run_stock(model: Path, inputs: Mapping[str, Any]) -> Values:
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(model, options)
    results = session.run(None, {value.name: inputs[value.name] for value in session.get_inputs()})
    return {value.name: result for value, result in zip(session.get_outputs(), results, strict=True)}


def has_unknown_rank(model: Path) -> bool:
    graph = onnx.load(model, load_external_data=False).graph
    types = [value.type for value in [*graph.input, *graph.output]]
    return any(kind.HasField("tensor_type") and not kind.tensor_type.HasField("shape") for kind in types)


def run_stage_files(folder: Path, inputs: Mapping[str, Any]) -> Values:
    """Checks each stage file whose ranks are known, and runs them in turn in stock ONNX Runtime."""
    values = dict(inputs)
    for stage in json.loads((folder / "manifest.json").read_text())["stages"]:
        if not has_unknown_rank(folder / stage["file"]):
            onnx.checker.check_model(folder / stage["file"])
        values |= run_stock(folder / stage["file"], values)
    return values


def same(actual: Any, expected: Any) -> bool:
    if isinstance(expected, list):
        return len(actual) == len(expected) and all(map(same, actual, expected))
    if expected is None or actual is None:
        return actual is expected
    if actual.shape != expected.shape:
        return False
    if expected.dtype.kind in "biuOU":
        return bool(np.array_equal(actual, expected))
    return bool(np.allclose(actual.astype(np.complex128), expected.astype(np.complex128), 1e-3, 1e-5, equal_nan=True))


def differing(actual: Mapping[str, Any], expected: Mapping[str, Any]) -> list[str]:
    return [name for name, value in expected.items() if not same(actual[name], value)]


def call(pipefit: Path, *arguments: object) -> Any:
    command = [str(pipefit), *map(str, arguments), "--format=json"]
    process = subprocess.run(command, capture_output=True, text=True, timeout=300, check=False)
    message = re.search("^error: (.*)\n  (.*)", process.stderr, re.MULTILINE)
    if process.returncode == 2 and message and "did not expect" not in message[2]:
        raise Refusal(f"{arguments[0]}: {message[1]}")
    if process.returncode != 0:
        raise RuntimeError(f"{arguments[0]} exited with {process.returncode}: {process.stderr.strip()}")
    return json.loads(process.stdout)


def call_in_stages(pipefit: Path, devices: int, *arguments: object) -> Any:
    """On that many devices, or on fewer if the graph has too few places where it can be cut."""
    try:
        return call(pipefit, *arguments, "--granularity=op", f"--devices={devices}")
    except Refusal as refusal:
        if devices == 1 or not re.search("cannot be cut|cannot leave a stage", str(refusal)):
            raise
        return call_in_stages(pipefit, devices - 1, *arguments)


def dimension_options(graph: onnx.GraphProto, inputs: Mapping[str, Any]) -> list[str]:
    sizes = {}
    for value in graph.input:
        if isinstance(inputs.get(value.name), np.ndarray):
            for axis, dim in enumerate(value.type.tensor_type.shape.dim):
                if not dim.HasField("dim_value"):
                    sizes[dim.dim_param or f"{value.name}:{axis}"] = inputs[value.name].shape[axis]
    return [f"--dim={name}={size}" for name, size in sizes.items()]


def input_options(inputs: Mapping[str, Any], folder: Path) -> list[str]:
    """Types that NumPy lacks are saved in a wider one. A sequence cannot be saved at all."""
    options = []
    for index, (name, value) in enumerate(inputs.items()):
        if not isinstance(value, np.ndarray):
            continue
        if value.dtype.isbuiltin != 1:
            value = value.astype(np.int8 if "int" in value.dtype.name else np.float32)
        np.save(folder / f"{index}.npy", value)
        options.append(f"--input={name}={folder}/{index}.npy")
    return options


def through_pipefit(pipefit: Path, case: Case, folder: Path) -> Outcome:
    graph = onnx.load(case.model).graph
    inputs, expected = test_data(case, graph)
    try:
        stock = run_stock(case.model, inputs)
    except Exception:  # ONNX Runtime's errors have no common base.
        stock = {}
    supported, kind = bool(stock), EXPECTED
    if supported and differing(stock, expected):
        expected, kind = stock, AS_STOCK
    dimensions = dimension_options(graph, inputs)
    devices = min(max(sum(node.op_type != "Constant" for node in graph.node), 1), 3)
    try:
        call(pipefit, "summary", case.model, *dimensions)
        call_in_stages(pipefit, devices, "split", case.model, *dimensions, "-o", folder / "stages")
        if supported and (wrong := differing(run_stage_files(folder / "stages", inputs), expected)):
            return Outcome(FAILED, f"the stage files give other values for {wrong}")
        options = [*input_options(inputs, folder), "--output-dir", folder / "out"]
        report = call_in_stages(pipefit, devices, "run", case.model, *options)
    except Refusal as refusal:
        return Outcome(REFUSED if supported else UNSUPPORTED, str(refusal))
    wrong = differing({name: np.load(folder / "out" / f"{name.replace('/', '_')}.npy") for name in expected}, expected)
    if wrong:
        return Outcome(FAILED if supported else UNSUPPORTED, f"run gives other values for {wrong}")
    stages = report["stages"]
    detail = f"{len(stages)} stages, memory {max((stage['error'] for stage in stages), key=abs):+.2%}"
    detail += ", a lower bound" if report["memory_is_lower_bound"] else ""
    return Outcome(kind, detail, len(stages), any(map(has_unknown_rank, folder.glob("stages/*.onnx"))))


def outcome_of(pipefit: Path, case: Case) -> Outcome:
    with tempfile.TemporaryDirectory() as folder:
        try:
            return through_pipefit(pipefit, case, Path(folder))
        except Exception as error:
            return Outcome(FAILED, f"{type(error).__name__}: {error}")


def print_counts(results: Sequence[tuple[Case, Outcome]]) -> None:
    counts: dict[str, collections.Counter[str]] = collections.defaultdict(collections.Counter)
    for case, outcome in results:
        for group in (case.group, "total"):
            counts[group].update(["tests", outcome.kind])
            counts[group]["in several stages"] += outcome.stages > 1
            counts[group]["with a cut of unknown rank"] += outcome.unknown_rank
    columns = ["tests", EXPECTED, AS_STOCK, REFUSED, UNSUPPORTED, FAILED]
    columns += ["in several stages", "with a cut of unknown rank"]
    groups = sorted(counts, key=lambda group: group == "total")
    print_table(["group", *columns], [[group, *(counts[group][column] for column in columns)] for group in groups])


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("--match", default="", help="only the tests whose GROUP/NAME this regex finds")
    parser.add_argument("--part", default="1/1", metavar="K/N", help="only every Nth of those, from the Kth")
    parser.add_argument("--jobs", type=int, default=2)
    parser.add_argument("--verbose", action="store_true", help="a line for every test, not just for failures")
    arguments = parser.parse_args()
    cases = [case for case in all_cases() if re.search(arguments.match, f"{case.group}/{case.name}")]
    part, parts = map(int, arguments.part.split("/"))
    cases = cases[part - 1 :: parts]
    results = []
    with ThreadPoolExecutor(arguments.jobs) as pool:
        for case, outcome in zip(cases, pool.map(lambda case: outcome_of(arguments.pipefit, case), cases), strict=True):
            results.append((case, outcome))
            if arguments.verbose or outcome.kind == FAILED:
                print(f"{case.group}/{case.name}\t{outcome.kind}\t{outcome.detail}", flush=True)
    print_counts(results)
    raise SystemExit(any(outcome.kind == FAILED for _, outcome in results))


if __name__ == "__main__":
    main()
