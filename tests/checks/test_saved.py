"""Every command gives the same bytes from a .pfit file as from the model, or says why it cannot."""

import pytest
from onnx import TensorProto, helper, save

COMMANDS = [
    "summary",
    "summary --format json",
    "ops --format csv",
    "layers --format json",
    "layers --format tsv --layer-regex (\\d+)",
    "affinity --format json",
    "communication",
    "plan --devices 3",
    "plan --devices 3 --memory 1KiB --format json",
    "plan --devices 2 --objective time --format json",
    "plan --devices 2 --training --micro-batches 4 --format json",
    "report --devices 2 -o -",
]


def test_every_command_answers_the_same(pipefit, any_input, tmp_path):
    saved = tmp_path / "saved.pfit"
    pipefit("save", *any_input, "-o", saved)
    answered = 0
    for command in COMMANDS:
        name, *options = command.split()
        expected = pipefit(name, *any_input, *options, code=None)
        assert pipefit(name, saved, *options, code=expected.returncode).stdout == expected.stdout, command
        answered += expected.returncode != 2
    assert answered >= len(COMMANDS) - 2  # Not every format has times, or a backward pass.
    difference = pipefit.json("diff", saved, *any_input, "--fail-above", "0")
    assert {layer["status"] for layer in difference["layers"]} == {"same"}


def test_saving_is_repeatable(pipefit, any_input):
    first = pipefit("save", *any_input, "-o", "-", text=False).stdout
    assert pipefit("save", *any_input, "-o", "-", text=False).stdout == first


def test_a_chosen_loss_and_frozen_weights_are_saved(pipefit, inputs, tmp_path):
    saved, request = tmp_path / "saved.pfit", ["--loss", "mse", "--freeze", "wte|lm_head"]
    pipefit("save", *inputs["onnx"], *request, "-o", saved)
    plan = ["--devices", "2", "--training"]
    expected = pipefit.json("plan", *inputs["onnx"], *plan, *request)
    assert pipefit.json("plan", saved, *plan, *request) == expected
    assert pipefit.json("plan", *inputs["onnx"], *plan)["stages"] != expected["stages"]


@pytest.mark.parametrize("change", ["--dim batch=2", "--training --loss l1", "--memory 1GiB --maximize batch"])
def test_other_sizes_are_refused(pipefit, inputs, tmp_path, change):
    pipefit("save", inputs["onnx"][0], "--dim", "batch=1,sequence=16", "-o", tmp_path / "saved.pfit")
    refusal = pipefit("plan", tmp_path / "saved.pfit", "--devices", "2", *change.split(), code=2)
    assert "a saved profile has fixed sizes" in refusal.stderr


def test_training_is_refused_or_planned_as_for_a_model_without_a_gradient(pipefit, tmp_path):
    values = [helper.make_tensor_value_info(name, TensorProto.FLOAT, [2, 2]) for name in "xy"]
    weight = helper.make_tensor("w", TensorProto.FLOAT, [2, 2], [1, 2, 3, 4])
    nodes = [helper.make_node("MatMul", ["x", "w"], ["h"]), helper.make_node("Mystery", ["h"], ["y"], domain="mine")]
    graph = helper.make_graph(nodes, "net", values[:1], values[1:], [weight])
    opsets = [helper.make_opsetid("", 18), helper.make_opsetid("mine", 1)]
    save(helper.make_model(graph, opset_imports=opsets), tmp_path / "model.onnx")
    pipefit("save", tmp_path / "model.onnx", "-o", tmp_path / "saved.pfit")
    expected = pipefit("plan", tmp_path / "model.onnx", "--training", code=None)
    answer = pipefit("plan", tmp_path / "saved.pfit", "--training", code=expected.returncode)
    assert answer.stdout == expected.stdout
    assert "Mystery" in answer.stdout + answer.stderr


@pytest.mark.parametrize("compiled", ["xla", "poplar"])
def test_a_compiled_profile_keeps_its_sizes_in_a_diff(pipefit, inputs, compiled):
    peak = pipefit.json("diff", *inputs[compiled], *inputs["onnx"])["peak"]
    assert peak["before"] == pipefit.json("summary", *inputs[compiled])["peak"]
    assert peak["after"] == pipefit.json("summary", *inputs["onnx"])["peak"]


def test_a_saved_baseline_keeps_its_sizes_in_a_diff(pipefit, inputs, tmp_path):
    model, larger = inputs["onnx"][0], ["--dim", "batch=8,sequence=16"]
    pipefit("save", *inputs["onnx"], "-o", tmp_path / "baseline.pfit")
    peak = pipefit.json("diff", tmp_path / "baseline.pfit", model, *larger, "--fail-above", "1%", code=1)["peak"]
    assert peak["before"] == pipefit.json("summary", *inputs["onnx"])["peak"]
    assert peak["after"] == pipefit.json("summary", model, *larger)["peak"]
