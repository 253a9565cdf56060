"""Time and memory of `plan` on ONNX models: the corpus beside ONNX's own shape inference in Python, and generated
models of up to 100,000 operations, and of up to 3,000 layers in training."""

import json
import sys
import tempfile
from pathlib import Path

import onnx
from harness import argument_parser, measure, print_table, verdict
from onnx import TensorProto, helper

PEER = "import sys, onnx; onnx.shape_inference.infer_shapes(onnx.load(sys.argv[1], load_external_data=False))"
SIZES = {"batch": 8, "batch_size": 8, "past_seq_len": 16, "past_sequence_length": 16}
WIDTH = 256


def corpus_row(pipefit: Path, path: Path) -> list[object]:
    model = onnx.load(path, load_external_data=False)
    symbols = {dim.dim_param for value in model.graph.input for dim in value.type.tensor_type.shape.dim} - {""}
    sequence = 16 if "tiny" in path.parent.name or path.name != "model.onnx" else 384
    sizes = {name: SIZES.get(name, 2 * sequence if "total" in name else sequence) for name in symbols}
    ours = measure([pipefit, "plan", path, "--devices=2", *(f"--dim={name}={size}" for name, size in sizes.items())], 9)
    peer = measure([sys.executable, "-c", PEER, path], 3)
    ratio = peer.seconds / ours.seconds
    figures = [ours.seconds * 1000, ours.megabytes, peer.seconds * 1000, ratio]
    name = path.parent.name if path.name == "model.onnx" else path.stem
    met = ours.seconds < 0.1 and ours.megabytes < 100 and ratio >= 4
    return [name, len(model.graph.node), *(f"{figure:.1f}" for figure in figures), verdict(met)]


def add_unit(graph: onnx.GraphProto, scope: str, states: str) -> str:
    """Ten operations, with two weights, a shape computed in the graph, a view and a residual."""

    def node(operator: str, *inputs: str, **attributes: int) -> str:
        name = f"{scope}/{operator}_{len(graph.node)}"
        graph.node.append(helper.make_node(operator, inputs, [f"{name}_output_0"], name, **attributes))
        return f"{name}_output_0"

    def weight(name: str, *dims: int) -> str:
        tensor = graph.initializer.add(name=f"{scope[1:].replace('/', '.')}.{name}", dims=dims)
        tensor.data_type, tensor.data_location = TensorProto.FLOAT, TensorProto.EXTERNAL
        tensor.external_data.add(key="location", value="absent.data")
        return str(tensor.name)

    hidden = node("Add", node("MatMul", states, weight("weight", WIDTH, WIDTH)), weight("bias", WIDTH))
    by_head = node("Reshape", hidden, node("Concat", node("Shape", hidden, end=2), "heads", axis=0))
    mixed = node("Reshape", node("Softmax", by_head), node("Shape", states))
    return node("Add", states, node("Relu", mixed))


def generate(path: Path, layers: int, units: str = "abcdefghij") -> None:
    shape = ["batch", "sequence", WIDTH]
    graph = helper.make_graph([], "stack", [helper.make_tensor_value_info("x", TensorProto.FLOAT, shape)], [])
    graph.initializer.append(helper.make_tensor("heads", TensorProto.INT64, [2], [8, -1]))
    states = "x"
    for layer in range(layers):
        for unit in units:
            states = add_unit(graph, f"/model/layers.{layer}/{unit}", states)
    graph.output.append(helper.make_tensor_value_info(states, TensorProto.FLOAT, shape))
    path.write_bytes(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)]).SerializeToString())


def scaling_row(pipefit: Path, folder: Path, layers: int) -> list[object]:
    path = folder / f"stack-{layers}.onnx"
    generate(path, layers)
    run = measure([pipefit, "plan", path, "--devices=64", "--dim=batch=8", "--dim=sequence=384", "--format=json"], 3)
    plan = json.loads(run.stdout)
    assert plan["optimal"] and len(plan["stages"]) == 64 and plan["stages"][-1]["layer_to"] == str(layers - 1)
    operations = 100 * layers
    figures = [f"{run.seconds:.2f}", f"{run.megabytes:.0f}", f"{run.seconds / operations * 1e6:.1f}"]
    return [layers, operations, *figures, f"{run.megabytes / operations * 1000:.1f}", verdict(run.seconds < 2)]


def training_row(pipefit: Path, folder: Path, layers: int) -> list[object]:
    """`save` builds the backward pass and plans nothing, so it shows which part grows."""
    path = folder / f"thin-{layers}.onnx"
    generate(path, layers, "a")
    sized = [path, "--dim=batch=2", "--dim=sequence=16"]
    saved = measure([pipefit, "save", *sized, "-o", folder / "thin.pfit"], 3)
    run = measure([pipefit, "plan", *sized, "--training", "--devices=4"], 3)
    return [layers, *(f"{figure:.2f}" for figure in (saved.seconds, run.seconds, run.seconds / layers * 1000))]


def main() -> None:
    arguments = argument_parser(__doc__).parse_args()
    corpus = arguments.shared / "corpus"
    paths = sorted(corpus.glob("onnx/*/model.onnx")) + sorted(corpus.glob("third-party/*/*.onnx"))
    print_table(
        ["Model", "Operations", "ms", "MB", "Python ms", "Times faster", "100 ms, 100 MB, 4 times"],
        [corpus_row(arguments.pipefit, path) for path in paths],
    )
    with tempfile.TemporaryDirectory() as folder:
        print_table(
            ["Layers", "Operations", "s", "MB", "µs an operation", "kB an operation", "2 s on 64 devices"],
            [scaling_row(arguments.pipefit, Path(folder), layers) for layers in (125, 250, 500, 1000)],
        )
        print_table(
            ["Layers in training", "s to differentiate", "s to plan", "ms a layer"],
            [training_row(arguments.pipefit, Path(folder), layers) for layers in (375, 750, 1500, 3000)],
        )


if __name__ == "__main__":
    main()
