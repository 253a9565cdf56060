"""Which weights of an ONNX export a training plan counts as trained, against PyTorch's training of the same model."""

import re

import numpy as np
import onnx
import pytest
import torch
from torch import nn

pytestmark = pytest.mark.filterwarnings("ignore")
ROWS, WIDTH = 96, 64
STEPS = ("--random-inputs", "--steps", 2, "--lr", 0.01)
PLAN = ("--training", "--devices", 1, "--loss", "mse", "--schedule", "gpipe", "--micro-batches")


def straight_through(function):
    class Estimator(torch.autograd.Function):
        @staticmethod
        def forward(context, x):
            context.save_for_backward(x)
            return function(x)

        @staticmethod
        def backward(context, gradient):
            return gradient * (context.saved_tensors[0].abs() < 8)

    return Estimator.apply


QUANTISERS = {
    "round": straight_through(torch.round),
    "sign": straight_through(torch.sign),
    "integers": straight_through(lambda x: x.to(torch.int8).float()),
    "spikes": straight_through(lambda x: (x > 0).float()),
    "fake": lambda x: torch.fake_quantize_per_tensor_affine(x, 0.1, 0, -128, 127),
}


class Block(nn.Module):
    def __init__(self, quantise):
        super().__init__()
        self.quantise, self.weight = quantise, nn.Parameter(torch.randn(WIDTH, WIDTH))

    def forward(self, x):
        return self.quantise(torch.tanh(x @ self.quantise(self.weight)))


class Stack(nn.Module):
    def __init__(self, quantise, head=True):
        super().__init__()
        self.layers = nn.Sequential(*(Block(quantise) for _ in range(4)))
        self.head = nn.Linear(WIDTH, 4) if head else nn.Identity()

    def forward(self, x):
        return self.head(self.layers(x))


class Pooled(Stack):
    def __init__(self):
        super().__init__(lambda x: x, head=False)
        self.pooler = nn.Linear(WIDTH, 32)

    def forward(self, x):
        states = self.layers(x)
        return states, torch.tanh(self.pooler(states))


def export(model, folder):
    path = folder / "model.onnx"
    torch.onnx.export(model.eval(), (torch.randn(ROWS, WIDTH),), path, dynamo=False, do_constant_folding=False)
    return path


def train_in_pytorch(model):
    """The bytes of the gradients, of Adam's moments, and of what is saved for the backward pass."""
    stored, saved = {weight.data_ptr() for weight in model.parameters()}, {}

    def keep(tensor):
        if tensor.data_ptr() not in stored:
            saved[tensor.data_ptr()] = tensor
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        outputs = model(torch.randn(ROWS, WIDTH))
        loss = sum(output.square().mean() for output in (outputs if isinstance(outputs, tuple) else [outputs]))
    loss.backward()
    adam = torch.optim.Adam(model.parameters())
    adam.step()
    return (
        sum(weight.grad.nbytes for weight in model.parameters() if weight.grad is not None),
        sum(state[moment].nbytes for state in adam.state.values() for moment in ("exp_avg", "exp_avg_sq")),
        sum(tensor.nbytes for tensor in saved.values()),
    )


def planned(pipefit, path, *options):
    """The same three figures, and the notes."""
    one, two = (pipefit.json("plan", path, *PLAN, count, *options) for count in (1, 2))
    roles = one["stages"][0]["roles"]
    return roles["gradients"], roles["optimizer_state"], two["bottleneck"] - one["bottleneck"], " ".join(one["notes"])


@pytest.mark.parametrize("head", [True, False])
@pytest.mark.parametrize("kind", QUANTISERS)
def test_weights_behind_a_straight_through_function_train(pipefit, tmp_path, kind, head):
    model = Stack(QUANTISERS[kind], head)
    gradients, moments, stash, notes = planned(pipefit, export(model, tmp_path))
    real_gradients, real_moments, saved = train_in_pytorch(model)
    print(f"{kind}: {stash} planned, {saved} saved")
    assert (gradients, moments) == (real_gradients, real_moments)
    assert saved <= stash <= 1.2 * saved
    assert "reaches 4 weights (64.0 KiB): layers.0.weight, layers.1.weight" in notes


def test_frozen_weights_behind_one_do_not(pipefit, tmp_path):
    model = Stack(QUANTISERS["round"])
    gradients, moments, _, notes = planned(pipefit, export(model, tmp_path), "--freeze", r"layers\.[01]")
    model.layers[:2].requires_grad_(False)
    assert (gradients, moments) == train_in_pytorch(model)[:2]
    assert "reaches 2 weights (32.0 KiB): layers.2.weight" in notes


def test_a_path_that_cannot_be_differentiated_is_estimated(pipefit, tmp_path):
    model = Stack(QUANTISERS["round"])
    model.layers[1].quantise = lambda x: QUANTISERS["round"](x * torch.det(x[:4, :4]))
    gradients, moments, stash, notes = planned(pipefit, export(model, tmp_path), "--freeze", r"layers\.0")
    model.layers[0].requires_grad_(False)
    real_gradients, real_moments, saved = train_in_pytorch(model)
    assert (gradients, moments) == (real_gradients, real_moments)
    assert stash >= saved
    assert "reaches 3 weights" in notes


def test_the_head_of_a_second_output_trains(pipefit, tmp_path):
    model = Pooled()
    gradients, moments, stash, notes = planned(pipefit, export(model, tmp_path))
    real_gradients, real_moments, saved = train_in_pytorch(model)
    assert (gradients, moments) == (real_gradients, real_moments)
    assert stash >= saved
    assert "pooler.weight, pooler.bias" in notes


def test_running_averages_are_not_taken_for_weights(pipefit, tmp_path):
    model = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.BatchNorm1d(WIDTH))
    for tensor in model.state_dict().values():
        tensor.copy_(torch.rand(tensor.shape))  # Equal ones would be exported as one.
    gradients, _, _, notes = planned(pipefit, export(model, tmp_path))
    assert gradients == train_in_pytorch(model)[0]
    assert "no gradient" not in notes


@pytest.mark.parametrize("make", [Pooled, lambda: Stack(QUANTISERS["round"])])
def test_train_follows_the_plan_and_predicts_what_it_runs(pipefit, tmp_path, make):
    path = export(make(), tmp_path)
    pipefit("plan", path, "--training", "--devices", 2, "--micro-batches", 1, "-o", tmp_path / "plan.json")
    report = pipefit.json("train", path, "--plan", tmp_path / "plan.json", *STEPS)
    for stage in report["stages"]:
        assert stage["predicted_peak"] == pytest.approx(stage["measured_peak"], rel=0.1)


class Towers(nn.Module):
    def __init__(self):
        super().__init__()
        self.vision, self.text = (nn.Sequential(nn.Linear(WIDTH, n), nn.Tanh(), nn.Linear(n, WIDTH)) for n in (96, 32))

    def forward(self, x):
        return self.text(self.vision(x))


@pytest.fixture(scope="module", params=[True, False], ids=["dynamo", "torchscript"])
def towers(request, tmp_path_factory):
    path = tmp_path_factory.mktemp("towers") / "model.onnx"
    torch.onnx.export(Towers().eval(), (torch.randn(2, 8, WIDTH),), path, dynamo=request.param)
    assert all("." not in weight.name for weight in onnx.load(path).graph.initializer if len(weight.dims) == 2)
    return path


@pytest.mark.parametrize("pattern", ["vision", r"^vision\.2\.", "^(?!text)", "^(?!.*bias)", r"0\.weight$"])
def test_a_pattern_freezes_what_it_does_in_pytorch(pipefit, towers, pattern):
    model = Towers()
    frozen = [weight.requires_grad_(False) for name, weight in model.named_parameters() if re.search(pattern, name)]
    gradients, moments, _, notes = planned(pipefit, towers, "--freeze", pattern)
    assert (gradients, moments) == train_in_pytorch(model)[:2]
    stated = re.search(rf"keeps {len(frozen)} weights \(([\d.]+) KiB\)", notes)
    assert float(stated[1]) == pytest.approx(sum(weight.nbytes for weight in frozen) / 1024, abs=0.06)


def test_train_leaves_a_frozen_tower_as_it_was(pipefit, towers, tmp_path):
    pipefit("train", towers, *STEPS, "--freeze", "vision", "--save-model", tmp_path / "t.onnx")
    before, after = (
        {weight.name: onnx.numpy_helper.to_array(weight) for weight in onnx.load(path).graph.initializer}
        for path in (towers, tmp_path / "t.onnx")
    )
    kept = sum(array.nbytes for name, array in before.items() if np.array_equal(array, after[name]))
    assert kept == sum(weight.nbytes for weight in Towers().vision.parameters())
    assert "matches no weight" in planned(pipefit, towers, "--freeze", "audio")[3]
