"""The models of `pipefit example` against PyTorch's own layers, and FP8 against an emulation."""

import dataclasses
import json
import statistics

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from onnx import numpy_helper
from torch import nn
from torch_layers import DecoderLayer, Recipe, mixture_of_experts

LAYER = "layers.0."


class Example:
    """A model from `pipefit example`, whose weights can be replaced."""

    def __init__(self, pipefit, folder, kind, *options):
        self.pipefit, self.folder, self.path = pipefit, folder, folder / "model.onnx"
        pipefit("example", kind, *options, "-o", self.path)
        self.model = onnx.load(self.path)

    def set_weights(self, draw):
        """Returns them as PyTorch's leaves."""
        weights = {}
        for tensor in self.model.graph.initializer:
            if tensor.name.endswith((".weight", ".bias")):
                weights[tensor.name] = draw(tensor.name, tuple(tensor.dims)).requires_grad_()
                tensor.CopyFrom(numpy_helper.from_array(weights[tensor.name].detach().numpy(), tensor.name))
        onnx.save(self.model, self.path)
        return weights

    def session(self, outputs, inputs=()):
        """In ONNX Runtime alone, with any tensor as an input or an output."""
        opsets = {"opset_imports": self.model.opset_import, "ir_version": self.model.ir_version}
        graph = onnx.GraphProto(name="part", initializer=self.model.graph.initializer)
        graph.input.extend([*self.model.graph.input, *inputs])
        given = {value.name for value in inputs}
        graph.node.extend(node for node in self.model.graph.node if node.output[0] not in given)
        graph.output.extend(onnx.ValueInfoProto(name=name) for name in outputs)
        options = onnxruntime.SessionOptions()
        options.log_severity_level, options.intra_op_num_threads = 3, 1
        return onnxruntime.InferenceSession(onnx.helper.make_model(graph, **opsets).SerializeToString(), options)

    def train(self, inputs, target, fetch, *options):
        """The report, and the tensors fetched after the last step."""
        arguments = ["train", self.path, "--loss=mse", "--optimizer=sgd", "--format=json", *options]
        for name, value in (inputs | {"target": target}).items():
            path = self.folder / f"given-{name}.npy"
            np.save(path, value.detach().numpy())
            arguments.append(f"--target={path}" if name == "target" else f"--input={name}={path}")
        if fetch:
            arguments += ["--output-dir", self.folder, *(f"--fetch={name}" for name in fetch)]
        report = self.pipefit(*arguments).stdout
        return report, {name: torch.from_numpy(np.load(self.folder / f"{name}.npy")) for name in fetch}


def normal(_name, shape):
    return 0.3 * torch.randn(shape)


def within(weights, prefix):
    return {name.removeprefix(prefix): value for name, value in weights.items() if name.startswith(prefix)}


def results_of(output, loss, leaves):
    gradients = torch.autograd.grad(loss, list(leaves.values()))
    return {"output": output.detach()} | {f"Gradient___{name}": g for name, g in zip(leaves, gradients, strict=True)}


def distance(actual, expected):
    return float((actual - expected).norm() / expected.norm())


def pytorch_layer(weights, decoder):
    """PyTorch's own layer, as a function of our weights."""
    layer = (nn.TransformerDecoderLayer if decoder else nn.TransformerEncoderLayer)(
        16, 4, 24, dropout=0, activation="gelu", batch_first=True, norm_first=True
    )
    modules = {"self_attn.in_proj_": ["self_attention.qkv"], "self_attn.out_proj.": ["self_attention.output"]}
    modules |= {"norm1.": ["self_attention.norm"], "linear1.": ["mlp.up"], "linear2.": ["mlp.down"]}
    modules |= {"norm3." if decoder else "norm2.": ["mlp.norm"]}
    if decoder:
        modules |= {"norm2.": ["cross_attention.norm"], "multihead_attn.out_proj.": ["cross_attention.output"]}
        modules |= {"multihead_attn.in_proj_": ["cross_attention.query", "cross_attention.key_value"]}
    parameters = {
        theirs + kind: torch.cat([weights[f"{name}.{kind}"].t() for name in ours])
        for theirs, ours in modules.items()
        for kind in ("weight", "bias")
    }
    return lambda *inputs, **masks: torch.func.functional_call(layer, parameters, inputs, masks, strict=True)


@pytest.mark.parametrize("decoder", [False, True])
@pytest.mark.parametrize(("options", "tolerance"), [([], 1e-5), (["--float16"], 1e-2)])
def test_a_stack_has_the_output_and_gradients_of_pytorchs_layers(pipefit, tmp_path, decoder, options, tolerance):
    torch.manual_seed(0)
    sizes = ["--layers=2", "--hidden=16", "--heads=4", "--feed-forward=24", "--dynamic", "--padding-mask"]
    options = [*sizes, "--query-key-layer-scaling", *options, *(["--decoder"] if decoder else [])]
    example = Example(pipefit, tmp_path, "transformer", *options)
    weights = example.set_weights(normal)
    inputs = {"input": torch.randn(3, 5, 16, requires_grad=True)}
    inputs["attention_mask"] = (torch.arange(5) < torch.tensor([[5], [3], [1]])).long()
    extra, masks = [], {"src_key_padding_mask": inputs["attention_mask"] == 0}
    if decoder:
        inputs["memory"] = torch.randn(3, 7, 16)
        inputs["memory_mask"] = (torch.arange(7) < torch.tensor([[2], [7], [4]])).long()
        extra, masks = [inputs["memory"]], {"tgt_key_padding_mask": inputs["attention_mask"] == 0}
        masks |= {"memory_key_padding_mask": inputs["memory_mask"] == 0, "tgt_mask": torch.ones(5, 5).triu(1).bool()}

    states, target = inputs["input"], torch.randn(3, 5, 16)
    for index in range(2):
        states = pytorch_layer(within(weights, f"layers.{index}."), decoder)(states, *extra, **masks)
    expected = results_of(states, nn.functional.mse_loss(states, target), weights | {"input": inputs["input"]})
    _, actual = example.train(inputs, target, expected, "--steps=0", "--lr=1")
    assert max(distance(actual[name], expected[name]) for name in expected) < tolerance


def test_the_gate_gives_the_reference_loss(pipefit, corpus, tmp_path):
    case = json.loads((corpus / "training/top2_gate.json").read_text())
    sizes = ["--layers=1", "--hidden=4", "--heads=1", "--experts=6", "--batch=1", "--sequence=12"]
    example = Example(pipefit, tmp_path, "moe", *sizes)
    example.set_weights(lambda name, shape: torch.tensor(case["weight"]).T if "gate" in name else torch.zeros(shape))
    normed = onnx.helper.make_tensor_value_info("/layers.0/moe/norm/LayerNormalization", onnx.TensorProto.FLOAT, None)
    tokens = np.array([case["input"]], np.float32)
    outputs = ["auxiliary_loss", "/layers.0/moe/gate/first", "/layers.0/moe/gate/combine_weights"]
    loss, first, combine = example.session(outputs, [normed]).run(None, {"input": tokens, normed.name: tokens})
    assert loss == pytest.approx(case["auxiliary_loss"], rel=1e-5)
    assert first.argmax(1).tolist() == case["first_expert"]
    assert combine.shape == (12, 6, 4)


@pytest.mark.parametrize("experts", [3, 4, 8])
def test_experts_have_the_output_and_gradients_of_a_loop_over_tokens(pipefit, tmp_path, experts):
    torch.manual_seed(experts)
    sizes = ["--layers=1", "--hidden=8", "--heads=2", "--feed-forward=12", f"--experts={experts}", "--dynamic"]
    example = Example(pipefit, tmp_path, "moe", *sizes)
    # With zero weights the attention adds nothing, which leaves the experts.
    weights = example.set_weights(lambda name, shape: torch.randn(shape) * (".moe." in name))
    weights = {name: value for name, value in weights.items() if ".moe." in name}
    moe = within(weights, LAYER + "moe.")
    x, target = torch.randn(2, 8, 8, requires_grad=True), torch.randn(2, 8, 8)
    normed = nn.functional.layer_norm(x, [8], moe["norm.weight"], moe["norm.bias"])
    mixed, balance, dropped = mixture_of_experts(moe, normed.flatten(0, 1))
    assert dropped > 0
    output = x + mixed.view_as(x)
    expected = results_of(output, nn.functional.mse_loss(output, target) + 10 * balance, weights | {"input": x})
    expected["auxiliary_loss"] = balance.detach()
    _, actual = example.train({"input": x}, target, expected, "--steps=0", "--lr=1", "--add-loss=auxiliary_loss=10")
    assert max(distance(actual[name], expected[name]) for name in expected) < 1e-5


# Its optimiser rounds to float16 in other places, which sends some values to the neighbouring float8.
@pytest.mark.parametrize(
    ("options", "tolerance"), [(["transformer", "--float16"], 0.15), (["moe", "--decoder", "--dropout=0.1"], 0.02)]
)
def test_an_fp8_model_and_its_training_graph_run_in_onnx_runtime_as_it_comes(pipefit, tmp_path, options, tolerance):
    torch.manual_seed(0)
    example = Example(pipefit, tmp_path, *options, "--fp8", "--layers=1")
    inputs = {value.name: torch.randn(4, 16, 64) for value in example.model.graph.input}
    target, fetch = torch.randn(4, 16, 64), ["output", "Gradient___layers.0.self_attention.qkv.weight"]
    graph = tmp_path / "training.onnx"
    _, expected = example.train(inputs, target, fetch, "--steps=0", "--lr=1", "--save-graph", graph)
    given = {name: value.numpy() for name, value in (inputs | {"target": target}).items()}
    for path, name in zip([example.path, graph], fetch, strict=True):
        session = onnxruntime.InferenceSession(path)
        feeds = {value.name: given.get(value.name, np.array(0)) for value in session.get_inputs()}
        assert distance(torch.from_numpy(session.run([name], feeds)[0]), expected[name]) < tolerance


BRANCHES = ["self_attention", "cross_attention", "mlp"]
DROPS = {"dropout": 0.01, "drop_path": 0.1}
RECIPES = [Recipe(), Recipe(amax="most_recent"), Recipe(margin=2, interval=2, history=2), Recipe(format="e4m3")]
STEPS, BATCH, RATE = 5, 4, 1e-3


def branch_masks(example, batch):
    """The masks are the model's own, as a function of the samples seen. Their statistics are tested in C++."""
    seen = onnx.helper.make_tensor_value_info("pipefit.samples_seen", onnx.TensorProto.INT64, [])
    names = {(branch, drop): f"/layers.0/{branch}/{drop}/keep" for branch in BRANCHES for drop in DROPS}
    session = example.session(names.values(), [seen])

    def masks(samples_seen):
        keep = dict(zip(names, session.run(None, batch | {seen.name: np.array(samples_seen)}), strict=True))
        factors = {key: torch.from_numpy(value) / (1 - DROPS[key[1]]) for key, value in keep.items()}
        return {branch: factors[branch, "dropout"] * factors[branch, "drop_path"] for branch in BRANCHES}

    return masks


def fp8_distances(pipefit, folder, draw):
    """After some steps of SGD: how far pipefit's tensors and scales are from the emulation's, and how far the
    emulation is from float32."""
    torch.manual_seed(draw)
    recipe = RECIPES[draw % len(RECIPES)]
    options = ["--layers=1", "--hidden=32", "--heads=2", "--feed-forward=32", "--sequence=8", f"--batch={BATCH}"]
    options += ["--decoder", f"--seed={draw}", *(f"--{drop.replace('_', '-')}={rate}" for drop, rate in DROPS.items())]
    options += ["--fp8", *(f"--fp8-{key}={value}" for key, value in dataclasses.asdict(recipe).items())]
    example = Example(pipefit, folder, "transformer", *options)
    weights = example.set_weights(lambda name, shape: 0.1 * torch.rand(shape) * name.endswith("weight"))
    # Each batch has its own magnitude, so that the scales have something to follow.
    magnitudes = (2 ** torch.randperm(STEPS)).repeat_interleave(BATCH).view(-1, 1, 1) / 4
    x, memory, target = (high * magnitudes * torch.rand(STEPS * BATCH, 8, 32) for high in (0.1, 10, 1))
    masks = branch_masks(example, {"input": x[:BATCH].numpy(), "memory": memory[:BATCH].numpy()})

    def step(layer, index):
        rows = slice(index * BATCH, (index + 1) * BATCH)
        states = x[rows].clone().requires_grad_()
        output = layer(states, memory[rows], masks(rows.start))
        return results_of(output, nn.functional.mse_loss(output, target[rows]), weights | {"input": states})

    emulation = DecoderLayer(within(weights, LAYER), 2, recipe)
    for index in range(STEPS):
        results = step(emulation, index)
        for name, weight in weights.items():
            weight.data -= RATE * results[f"Gradient___{name}"]
    scales = {
        f"{LAYER}{name}.{tensor}_fp8_state": state.scale
        for name, states in emulation.scales.items()
        for tensor, state in states.items()
    }
    expected, unquantised = step(emulation, 0), step(DecoderLayer(within(weights, LAYER), 2), 0)

    options = [f"--steps={STEPS}", f"--batch-size={BATCH}", f"--lr={RATE}", "--save-model", folder / "trained.onnx"]
    _, actual = example.train({"input": x, "memory": memory}, target, expected, *options)
    trained = {tensor.name: tensor for tensor in onnx.load(folder / "trained.onnx").graph.initializer}
    assert len(scales) == 7 * 3
    return (
        max(distance(actual[name], expected[name]) for name in expected),
        max(abs(numpy_helper.to_array(trained[name])[0] / float(scale) - 1) for name, scale in scales.items()),
        max(distance(unquantised[name], expected[name]) for name in expected),
    )


def test_fp8_training_agrees_with_an_emulation_on_many_draws(pipefit, tmp_path):
    tensors, scales, quantisation = zip(*(fp8_distances(pipefit, tmp_path, draw) for draw in range(20)), strict=True)
    print(f"tensors: median {statistics.median(tensors):.1e}, worst {max(tensors):.1e}; scales: {max(scales):.1e}")
    print(f"the emulation is at least {min(quantisation):.1e} from float32")
    # A value on a rounding boundary may fall either way, so a draw need not agree to float32's precision.
    assert all(error < gap / 3 for error, gap in zip(tensors, quantisation, strict=True))
    assert statistics.median(tensors) < 1e-3
    assert statistics.median(scales) < 1e-4 and max(scales) < 0.02


def test_the_fp8_stash_is_one_byte_an_element_as_planned_and_as_measured(pipefit, tmp_path):
    hidden, wide, sequence = 32, 256, 16
    sizes = ["--layers=1", f"--hidden={hidden}", f"--feed-forward={wide}", f"--sequence={sequence}", "--batch=8"]

    def growth(*options):
        """Of the predicted and the measured peak, for each further micro-batch that GPipe holds."""
        example = Example(pipefit, tmp_path, "transformer", *sizes, *options)
        peaks = []
        for count in (4, 5):
            x = torch.randn(8 * count, sequence, hidden)
            options = ["--steps=1", "--lr=0.1", "--schedule=gpipe", f"--micro-batches={count}"]
            stage = json.loads(example.train({"input": x}, x, [], *options)[0])["stages"][0]
            peaks.append(np.array([stage["predicted_peak"], stage["measured_peak"]]))
        return peaks[1] - peaks[0]

    dense_inputs = 8 * sequence * (3 * hidden + wide)
    assert growth() - growth("--fp8") == pytest.approx([(4 - 1) * dense_inputs] * 2, rel=0.001)
