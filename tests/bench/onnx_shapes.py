"""Compares every shape that pipefit infers with the tensor that ONNX Runtime computes, on freshly exported models."""

import json
import re
import subprocess
import tempfile
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from harness import argument_parser, print_table

SCRIPTED = ["unet", "lstm", "loop", "encoder", "vit", "swin", "whisper", "wav2vec2", "deberta", "qwen2"]
RECIPES = [f"{name}-script" for name in SCRIPTED]
RECIPES += [f"{name}-dynamo" for name in ("unet", "vit", "whisper", "deberta", "qwen2")]
RECIPES += [f"unet-script-{rewrite}" for rewrite in ("qdq", "qlinear", "qdq-fused")]
RECIPES += [f"encoder-script-{rewrite}" for rewrite in ("qlinear", "dynamic8", "dynamic8-fused", "nbits", "qdq4")]
RECIPES += ["lstm-script-dynamic8", "vit-script-fused", "vit-script-qlinear", "qwen2-dynamo-fused"]


def spelled(array: np.ndarray) -> str:
    name = re.sub("^(float[48])_", r"\1", array.dtype.name).replace("e2m1fn", "e2m1").replace("e8m0fnu", "e8m0")
    return f"{name}[{', '.join(map(str, array.shape))}]"


def inferred_shapes(pipefit: Path, model: onnx.ModelProto, sizes: dict[str, int]) -> dict[str, str]:
    """Drops the shapes that the model declares, so that each one has to be inferred. Unresolved ones read "?"."""
    model.graph.ClearField("value_info")
    for output in model.graph.output:
        output.ClearField("type")
    command = [str(pipefit), "summary", "-", "--top=1000000", "--format=json"]
    command += [f"--dim={name}={size}" for name, size in sizes.items()]
    summary = json.loads(subprocess.check_output(command, input=model.SerializeToString()))
    return {tensor["name"]: tensor["shape"] for tensor in summary["largest"]} | dict.fromkeys(
        summary["unresolved"], "?"
    )


def real_shapes(model: onnx.ModelProto, feeds: dict[str, np.ndarray]) -> dict[str, str]:
    """Makes every tensor an output, which also gives a view its own storage, and so its own row in a summary."""
    names = [name for node in model.graph.node for name in node.output if name]
    model.graph.ClearField("value_info")
    model.graph.ClearField("output")
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level = 3
    options.intra_op_num_threads = 1
    values = onnxruntime.InferenceSession(model.SerializeToString(), options).run(names, feeds)
    arrays = {name: value for name, value in zip(names, values, strict=True) if isinstance(value, np.ndarray)}
    return {name: spelled(array) for name, array in arrays.items() if array.size}


def compare(
    pipefit: Path, model: onnx.ModelProto, feeds: dict[str, np.ndarray], sizes: dict[str, int]
) -> tuple[int, list[str]]:
    """The number of tensors, and a line for each that is unresolved or wrong."""
    real = real_shapes(model, feeds)
    inferred = inferred_shapes(pipefit, model, sizes)
    names = [
        name
        for name in real | inferred
        if inferred.get(name) == "?" or name in real and inferred.get(name) != real[name]
    ]
    return len(real), [f"{name} is {real.get(name)}, not {inferred.get(name)}" for name in names]


def main() -> None:
    from onnx_exports import COMPARED, exported, feeds

    parser = argument_parser(__doc__)
    parser.add_argument("--exports", type=Path, help="a folder in which to keep the models between runs")
    parser.add_argument("recipes", nargs="*", default=RECIPES)
    arguments = parser.parse_args()
    rows = []
    with tempfile.TemporaryDirectory() as scratch:
        for recipe in arguments.recipes:
            model = onnx.load(exported(recipe, arguments.exports or Path(scratch)))
            count, faults = compare(arguments.pipefit, model, feeds(model, COMPARED), COMPARED)
            rows.append([recipe, count, len(faults), faults[0] if faults else ""])
    print_table(["Model", "Tensors", "Unresolved or wrong", "First"], rows)


if __name__ == "__main__":
    main()
