"""pipefit train against PyTorch's losses and gradients, and its plans against its own meter."""

import json
import signal
import subprocess
import time

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from mpi import launcher
from onnx import numpy_helper
from safetensors.numpy import load_file
from torch_models import make_task

pytestmark = pytest.mark.filterwarnings("ignore")


def language_task(corpus, name, optimizer):
    """The arguments of a reference run, and PyTorch's losses."""
    folder = corpus / "training"
    reference = json.loads((folder / "losses.json").read_text())[name][optimizer]
    arguments = ["train", corpus / "onnx" / name / "model.onnx", "--input", f"input_ids={folder / 'input_ids.npy'}"]
    arguments += ["--target", folder / "target.npy", "--loss", "cross-entropy", "--optimizer", optimizer]
    arguments += ["--lr", reference["lr"], *(["--freeze", "expand_2"] if name == "tiny-llama" else [])]
    return arguments, reference["losses"]


def assert_predicted(report):
    for stage in report["stages"]:
        assert stage["predicted_peak"] == pytest.approx(stage["measured_peak"], rel=0.05), report["stages"]


def weights_of(path):
    return {tensor.name: numpy_helper.to_array(tensor) for tensor in onnx.load(path).graph.initializer}


@pytest.mark.parametrize("name", ["tiny-bert", "tiny-gpt2", "tiny-llama"])
@pytest.mark.parametrize(
    ("optimizer", "devices", "schedule", "micro_batches", "recompute"),
    [
        ("sgd", 1, "1f1b", 1, "none"),
        ("sgd", 4, "gpipe", 8, "all"),
        ("momentum", 2, "gpipe", 4, "none"),
        ("momentum", 4, "1f1b", 3, "none"),
        ("adam", 2, "1f1b", 2, "all"),
        ("adam", 4, "1f1b", 8, "none"),
    ],
)
def test_losses_equal_pytorchs(pipefit, corpus, name, optimizer, devices, schedule, micro_batches, recompute):
    arguments, expected = language_task(corpus, name, optimizer)
    plan = ["--devices", devices, "--schedule", schedule, "--micro-batches", micro_batches, "--recompute", recompute]
    report = pipefit.json(*arguments, *plan, "--steps", 10)
    assert report["losses"] == pytest.approx(expected, abs=1e-4)
    assert len(report["stages"]) == devices
    if 8 % micro_batches == 0:
        assert_predicted(report)


def test_a_saved_plan_is_the_one_that_trains(pipefit, corpus, tmp_path):
    arguments, expected = language_task(corpus, "tiny-llama", "adam")
    sizes = ["--dim", "batch=2", "--dim", "sequence=16", "--devices", 3, "--micro-batches", 4, "--format", "json"]
    pipefit("plan", arguments[1], *sizes, "--training", "--freeze", "expand_2", "-o", tmp_path / "training.json")
    pipefit("plan", arguments[1], *sizes, "-o", tmp_path / "inference.json")
    for name in ("inference.json", "training.json"):
        process = pipefit(*arguments, "--plan", tmp_path / name, "--steps", 2, "--format", "json")
        report, plan = json.loads(process.stdout), json.loads((tmp_path / name).read_text())
        assert report["losses"] == pytest.approx(expected[:2], abs=1e-4)
        assert [stage["layer_from"] for stage in report["stages"]] == [stage["layer_from"] for stage in plan["stages"]]
    assert [stage["predicted_peak"] for stage in report["stages"]] == [
        stage["mem"]["max_tile_mem"] for stage in plan["stages"]
    ]
    assert "training 57 weights: model.model.layers.0.input_layernorm.weight, " in process.stderr
    assert "--freeze keeps 1 weight: expand_2" in process.stderr


def test_ranks_train_a_tied_model_and_resume_what_one_process_began(pipefit, corpus, tmp_path):
    arguments, expected = language_task(corpus, "tiny-gpt2", "adam")
    arguments += ["--micro-batches", 4, "--checkpoint", tmp_path / "state", "--resume"]
    pipefit(*arguments, "--steps", 3)
    command = [*launcher(pipefit.path, 4), pipefit.path, *arguments, "--steps", 10, "--format", "json"]
    process = subprocess.run(list(map(str, command)), capture_output=True, text=True, timeout=120, check=False)
    assert process.returncode == 0, process.stderr
    report = json.loads(process.stdout)
    assert len(report["stages"]) == 4
    assert report["losses"] == pytest.approx(expected, abs=1e-4)
    assert_predicted(report)


def test_a_killed_run_resumes_to_the_same_result(pipefit, corpus, tmp_path):
    arguments, _ = language_task(corpus, "tiny-gpt2", "adam")
    arguments += ["--devices", 2, "--micro-batches", 2]
    checkpoint = ["--checkpoint", tmp_path / "state", "--checkpoint-every", 1, "--resume"]
    with subprocess.Popen(
        [pipefit.path, *map(str, [*arguments, *checkpoint, "--steps", 10**6])], stderr=subprocess.DEVNULL
    ) as process:
        while not (tmp_path / "state").exists() and process.poll() is None:
            time.sleep(0.01)
        time.sleep(0.05)
        process.kill()
    assert process.returncode == -signal.SIGKILL
    steps = ["--steps", len(load_file(tmp_path / "state")["losses"]) + 5]
    resumed = pipefit.json(*arguments, *checkpoint, *steps, "--save-model", tmp_path / "resumed.onnx")
    unbroken = pipefit.json(*arguments, *steps, "--save-model", tmp_path / "unbroken.onnx")
    assert resumed["losses"] == unbroken["losses"]
    assert (tmp_path / "resumed.onnx").read_bytes() == (tmp_path / "unbroken.onnx").read_bytes()


def test_a_diverging_run_stops_and_keeps_its_checkpoint(pipefit, corpus, tmp_path):
    arguments, _ = language_task(corpus, "tiny-bert", "sgd")
    arguments[arguments.index("--lr") + 1] = 1e12
    results = ["--checkpoint", tmp_path / "state", "--checkpoint-every", 1, "--save-model", tmp_path / "trained.onnx"]
    stderr = pipefit(*arguments, *results, "--devices", 2, "--steps", 50, code=2).stderr
    state = load_file(tmp_path / "state")
    assert f"at step {len(state['losses']) + 1}: the first bad tensor is " in stderr
    assert all(np.isfinite(tensor).all() for tensor in state.values())
    assert [path.name for path in tmp_path.iterdir()] == ["state"]


@pytest.mark.parametrize("dynamo", [False, True])
@pytest.mark.parametrize("name", ["mlp", "cnn", "vit", "llama"])
def test_exported_models_train_as_in_pytorch(pipefit, tmp_path, name, dynamo):
    task = make_task(name, width=16, depth=2, batch=4, size=8)
    arguments = task.export(tmp_path, dynamo)
    # PyTorch divides the batch too, since a batch normalisation depends on it.
    expected, _ = task.train(torch.optim.SGD(task.model.parameters(), 0.02, momentum=0.9), 5, micro_batches=2)
    arguments += ["--optimizer", "momentum", "--lr", 0.02, "--steps", 5, "--devices", 2, "--micro-batches", 2]
    arguments += ["--recompute", "all" if dynamo else "none"]
    report = pipefit.json("train", *arguments, "--save-model", tmp_path / "trained.onnx")
    assert report["losses"] == pytest.approx(expected, abs=1e-4)
    assert_predicted(report)
    onnx.checker.check_model(tmp_path / "trained.onnx")
    trained = weights_of(tmp_path / "trained.onnx")
    for key, weight in task.model.named_parameters():
        np.testing.assert_allclose(trained[key], weight.detach(), atol=1e-4, err_msg=key)


def test_a_folded_product_and_its_gradients_equal_pytorchs(pipefit, tmp_path):
    header = '<ir_version: 10, opset_import: ["": 18]>'
    graph = "product (float[2,384,1024] a, float[1024,1024] b) => (float[2,384,1024] y) { y = MatMul(a, b) }"
    onnx.save(onnx.parser.parse_model(header + graph), tmp_path / "model.onnx")
    torch.manual_seed(0)
    given = {"a": torch.randn(2, 384, 1024), "b": torch.randn(1024, 1024), "target": torch.randn(2, 384, 1024)}
    for name, tensor in given.items():
        np.save(tmp_path / f"{name}.npy", tensor.numpy())
    output = given["a"].requires_grad_() @ given["b"].requires_grad_()
    torch.nn.functional.mse_loss(output, given["target"]).backward()
    expected = {"y": output.detach(), "Gradient___a": given["a"].grad, "Gradient___b": given["b"].grad}

    arguments = ["--input", "a=a.npy", "--input", "b=b.npy", "--target", "target.npy", "--loss", "mse", "--steps", 0]
    arguments += ["--save-graph", "graph.json", "--save-graph", "graph.onnx", *(f"--fetch={name}" for name in expected)]
    pipefit("train", "model.onnx", *arguments, "--output-dir", "out", cwd=tmp_path)
    session = onnxruntime.InferenceSession(tmp_path / "graph.onnx")
    from_graph = session.run(list(expected), {name: tensor.detach().numpy() for name, tensor in given.items()})
    for (name, value), exported in zip(expected.items(), from_graph, strict=True):
        for ours in (np.load(tmp_path / "out" / f"{name}.npy"), exported):
            np.testing.assert_allclose(ours, value, atol=1e-5 * value.abs().max().item())
    operations = json.loads((tmp_path / "graph.json").read_text())["maingraph"]
    products = [operation for operation in operations if operation["type"] == "MatMul"]
    assert len(products) == 3
    assert products[0]["inputs"][0]["shape"] == "[1 768 1024]"
    assert all(operation["type"] != "ReduceSum" for operation in operations)


@pytest.mark.parametrize("name", ["tiny-t5", "tiny-resnet"])
@pytest.mark.parametrize("recompute", ["none", "all"])
def test_the_other_corpus_models_train_as_planned(pipefit, corpus, name, recompute):
    folder = corpus / "onnx" / name
    inputs = [f"--input={path.stem}={path}" for path in folder.glob("*.npy") if path.stem != "logits"]
    arguments = ["train", folder / "model.onnx", *inputs, "--random-inputs", "--lr", 1e-3, "--steps", 3]
    report = pipefit.json(*arguments, "--devices", 4, "--micro-batches", 2, "--recompute", recompute)
    assert report["losses"] == pytest.approx(pipefit.json(*arguments)["losses"], abs=1e-4)
    assert report["losses"][-1] < report["losses"][0]
    assert_predicted(report)


def test_recomputation_is_predicted_where_activations_outweigh_the_weights(pipefit, corpus):
    arguments = [
        "--random-inputs",
        "--dim",
        "batch=32",
        "--optimizer",
        "sgd",
        "--lr",
        0.01,
        "--steps",
        1,
        "--devices",
        2,
    ]
    model = corpus / "onnx/tiny-resnet/model.onnx"
    assert_predicted(pipefit.json("train", model, *arguments, "--micro-batches", 4, "--recompute", "all"))


@pytest.mark.parametrize(
    "example", ["transformer", "transformer --fp8", "moe", "moe --fp8", "transformer --float16 --decoder --dropout 0.1"]
)
def test_examples_train_as_planned(pipefit, tmp_path, example):
    pipefit("example", *example.split(), "-o", tmp_path / "model.onnx")
    arguments = ["--random-inputs", "--loss", "mse", "--lr", 1e-3, "--steps", 5, "--devices", 2, "--micro-batches", 4]
    process = pipefit("train", tmp_path / "model.onnx", *arguments, "--format", "json")
    report = json.loads(process.stdout)
    assert report["losses"][-1] < report["losses"][0]
    assert_predicted(report)
    layers = pipefit.json("layers", tmp_path / "model.onnx")["layers"]
    assert report["stages"][-1]["layer_to"] == layers[-1]["name"]
    assert ("expert capacity" in process.stderr) == example.startswith("moe")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (["--loss", "graph"], "Couldn't find a loss in graph"),
        (["--lr", "nan"], "not a number"),
        (["--momentum", "0.9"], "use --optimizer momentum"),
        (["--batch-size", "3"], "does not divide"),
        (["--schedule", "interleaved", "--devices", "2", "--micro-batches", "2"], "gpipe or 1f1b"),
        (["--save-model", "absent/trained.onnx"], "cannot write"),
        (["--save-model", "same", "--checkpoint", "same"], "two results"),
        (["--fetch", "Gradient___nothing"], "no tensor called nothing"),
    ],
)
def test_bad_options_are_refused_before_the_first_step(pipefit, corpus, tmp_path, change, message):
    arguments, _ = language_task(corpus, "tiny-bert", "sgd")
    if change[0] in arguments:
        del arguments[arguments.index(change[0]) : arguments.index(change[0]) + 2]
    stderr = pipefit(*arguments, "--steps", 1, *change, code=2, cwd=tmp_path).stderr
    assert message in stderr
    assert "step 1 of" not in stderr
    assert not list(tmp_path.iterdir())
