"""Layers of real models, with their names, with only their weights' names, and with none."""

import csv
import io
import json
import re

import onnx
import pytest
import torch
import transformers as hf

TEXT = ("--dim", "batch=1", "--dim", "sequence=16")
ONNX_MODELS = {
    "bert-large": (24, TEXT),
    "gpt2": (12, TEXT),
    "llama-1b": (16, TEXT),
    "t5-small": (12, (*TEXT, "--dim", "decoder_sequence=16")),
    "resnet50": (16, ("--dim", "batch=1")),
}
XLA_PROGRAMS = [
    "convnet",
    "moe",
    *(f"transformer{kind}" for kind in ("", "-train", "-scan", "-scan-train", "-sharded")),
]

SIZES = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 4}
EXPORTS = {
    "albert": (5, SIZES | {"vocab_size": 50, "embedding_size": 16, "num_hidden_layers": 5}),
    "convnext": (9, {"hidden_sizes": [8, 12, 16, 20], "depths": [2, 2, 3, 2]}),
    "segformer": (8, {"hidden_sizes": [8, 16, 20, 32]}),
    "vit": (3, SIZES | {"image_size": 64, "num_hidden_layers": 3}),
}


def blocks_of(pipefit, *arguments):
    return [layer for layer in pipefit.json("layers", *arguments)["layers"] if layer["block"]]


def strip_names(source, destination, keep_weight_names):
    model = onnx.load(source, load_external_data=False)
    graph = model.graph
    names = {"": ""} | {tensor.name: tensor.name for tensor in graph.initializer if keep_weight_names}

    def rename(name):
        return names.setdefault(name, f"t{len(names)}")

    for value in [*graph.input, *graph.output, *graph.value_info, *graph.initializer]:
        value.name = rename(value.name)
        del value.metadata_props[:]
    for node in graph.node:
        node.name = node.doc_string = ""
        del node.metadata_props[:]
        node.input[:] = [rename(name) for name in node.input]
        node.output[:] = [rename(name) for name in node.output]
    destination.write_bytes(model.SerializeToString())
    return destination


@pytest.mark.parametrize("name", ONNX_MODELS)
def test_onnx_blocks_hold_their_scopes(pipefit, corpus, name):
    count, dimensions = ONNX_MODELS[name]
    path = corpus / "onnx" / name / "model.onnx"
    blocks = blocks_of(pipefit, path, *dimensions)
    assert len(blocks) == count
    products = 0
    for row in csv.DictReader(io.StringIO(pipefit("ops", path, *dimensions, "--format", "csv").stdout)):
        assert row["reason"]
        owners = [
            block["name"] for block in blocks if f"{row['scope']}/".replace("/", ".").startswith(block["module"] + ".")
        ]
        if owners and row["type"] in ("MatMul", "Gemm", "Conv"):
            assert [row["layer"]] == owners
            products += 1
    assert products >= 3 * count


@pytest.mark.parametrize("keep_weight_names", [True, False])
@pytest.mark.parametrize("name", ONNX_MODELS)
def test_stripped_names_give_the_same_blocks(pipefit, corpus, tmp_path, name, keep_weight_names):
    _, dimensions = ONNX_MODELS[name]
    path = corpus / "onnx" / name / "model.onnx"
    stripped = strip_names(path, tmp_path / "model.onnx", keep_weight_names)
    named = [block["roles"]["weights"] for block in blocks_of(pipefit, path, *dimensions)]
    assert [block["roles"]["weights"] for block in blocks_of(pipefit, stripped, *dimensions)] == pytest.approx(
        named, rel=0.01
    )


@pytest.mark.parametrize(("name", "count"), [("llama", 2), ("gpt2-past", 5)])
def test_fused_operators(pipefit, corpus, name, count):
    path = corpus / "third-party/onnxruntime-genai" / f"{name}.onnx"
    shapes = str([value.type for value in onnx.load(path, load_external_data=False).graph.input])
    dimensions = ",".join(f"{dimension}=4" for dimension in sorted(set(re.findall(r'dim_param: "(\w+)"', shapes))))
    assert [block["name"] for block in blocks_of(pipefit, path, "--dim", dimensions)] == [
        str(index) for index in range(count)
    ]


@pytest.mark.parametrize("name", XLA_PROGRAMS)
def test_xla_blocks(pipefit, corpus, name):
    blocks = blocks_of(pipefit, corpus / "xla" / name / "dump")
    assert len(blocks) == json.loads((corpus / "xla" / name / "truth.json").read_text())["blocks"]
    if name.endswith("train"):
        for block in blocks:  # Adam keeps two moments beside each weight.
            assert block["roles"]["optimizer_state"] == pytest.approx(2 * block["roles"]["weights"], rel=0.01)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("model_type", EXPORTS)
def test_other_architectures(pipefit, tmp_path, model_type):
    count, settings = EXPORTS[model_type]
    config = hf.AutoConfig.for_model(model_type, **settings)
    model = hf.AutoModel.from_config(config, attn_implementation="eager").eval()
    example = torch.ones(1, 8, dtype=torch.long) if "vocab_size" in settings else torch.ones(1, 3, 64, 64)

    class Wrapper(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.model = model

        def forward(self, example):
            return self.model(example)[0]

    torch.onnx.export(Wrapper(), (example,), tmp_path / "model.onnx", dynamo=False)
    assert len(blocks_of(pipefit, tmp_path / "model.onnx")) == count
