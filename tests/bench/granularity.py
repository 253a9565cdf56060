"""Compares cuts between operations with cuts between layers, on four devices, at the default time limit."""

import json
from itertools import product

from harness import argument_parser, measure, print_table

TEXT = ["--dim", "batch=4", "--dim", "sequence=128"]
MODELS = {
    "bert-large": ["onnx/bert-large/model.onnx", *TEXT],
    "bert-large, training": ["onnx/bert-large/model.onnx", *TEXT, "--training"],
    "llama-1b": ["onnx/llama-1b/model.onnx", *TEXT],
    "resnet50": ["onnx/resnet50/model.onnx", "--dim", "batch=4"],
    "t5-small": ["onnx/t5-small/model.onnx", *TEXT, "--dim", "decoder_sequence=16"],
    "XLA transformer": ["xla/transformer/dump"],
    "XLA transformer, training": ["xla/transformer-train/dump", "--training"],
}


def main() -> None:
    arguments = argument_parser(__doc__).parse_args()
    rows = []
    for (name, (path, *options)), objective in product(MODELS.items(), ["time", "memory"]):
        command = [arguments.pipefit, "plan", arguments.shared / "corpus" / path, *options, "--devices", 4]
        command += ["--objective", objective, "--format", "json"]
        by_layer = json.loads(measure(command, repeats=1).stdout)["bottleneck"]
        search = measure([*command, "--granularity", "op"], repeats=1)
        plan = json.loads(search.stdout)
        proof = "optimal" if plan["optimal"] else f"at least {plan['lower_bound'] / by_layer:.3f}"
        rows.append([name, objective, f"{plan['bottleneck'] / by_layer:.3f}", proof, f"{search.seconds:.2f}"])
    print_table(["Model", "Objective", "Share of the layer plan's bottleneck", "Proven", "Seconds"], rows)


if __name__ == "__main__":
    main()
