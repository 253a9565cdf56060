"""Times the solvers on 1,000 uneven layers and 64 devices. The target is 1 s for either objective."""

import json
import random
import tempfile
from pathlib import Path

import onnx
from harness import argument_parser, measure, print_table, verdict
from onnx import TensorProto, helper

LAYERS = 1000
DEVICES = 64
CASES = [
    "--objective memory",
    "--objective time",
    "--objective time --device " + ",".join(["a100", "l4"] * (DEVICES // 2)),
    "--objective memory --training",
    "--objective time --training --memory 80GB",
    "--recompute all",
    "--recompute auto --memory 6GiB",
    "--schedule interleaved",
]


def uneven_model() -> onnx.ModelProto:
    """Residual MLP blocks of random widths, with their weights left out."""
    widths = random.Random(1)
    nodes, weights = [], []
    last = "x"
    for layer in range(LAYERS):
        width = 256 * widths.randint(2, 32)
        for name, shape in (("up", [1024, width]), ("down", [width, 1024])):
            weight = TensorProto(name=f"layers.{layer}.{name}.weight", data_type=TensorProto.FLOAT, dims=shape)
            weight.data_location = TensorProto.EXTERNAL
            weight.external_data.add(key="location", value="absent")
            weights.append(weight)
        scope = f"/layers.{layer}/"
        for kind, inputs, output in (
            ("MatMul", [last, f"layers.{layer}.up.weight"], "up"),
            ("Relu", [scope + "up"], "active"),
            ("MatMul", [scope + "active", f"layers.{layer}.down.weight"], "down"),
            ("Add", [last, scope + "down"], "sum"),
        ):
            nodes.append(helper.make_node(kind, inputs, [scope + output], name=f"{scope}{output}/{kind}"))
        last = scope + "sum"
    ends = [[helper.make_tensor_value_info(name, TensorProto.FLOAT, [1024, 1024])] for name in ("x", last)]
    return helper.make_model(
        helper.make_graph(nodes, "uneven", *ends, weights), opset_imports=[helper.make_opsetid("", 18)]
    )


def main() -> None:
    arguments = argument_parser(__doc__).parse_args()
    rows = []
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "model.onnx"
        path.write_bytes(uneven_model().SerializeToString())
        for case in CASES:
            command = [arguments.pipefit, "plan", path, "--devices", DEVICES, "--format", "json", *case.split()]
            run = measure(command, repeats=3)
            proven = "yes" if json.loads(run.stdout)["optimal"] else "no"
            label = case if len(case) < 60 else case[: case.index("l4") + 2] + ",..."
            rows.append([f"`{label}`", f"{run.seconds:.2f}", f"{run.megabytes:.0f}", proven, verdict(run.seconds < 1)])
    print_table(["options", "seconds", "MB", "proven optimal", "under 1 s"], rows)


if __name__ == "__main__":
    main()
