"""Bad input gets one error and exit code 2 from every command, and loses nothing."""

import gzip
import random

import numpy
import pytest
from onnx import TensorProto, helper

# Each command that reads a model, with the least that it needs besides.
COMMANDS = {
    "summary": "",
    "ops": "",
    "layers": "",
    "affinity": "",
    "communication": "",
    "save": "-o kept",
    "diff": "input",
    "plan": "--devices 1 -o kept",
    "report": "--devices 1 -o kept",
    "split": "--devices 1 -o stages",
    "run": "--devices 1 --random-inputs",
    "measure": "--random-inputs -o kept",
    "train": "--devices 1 --input x=x.npy --target x.npy --loss mse --optimizer sgd --lr 0.1 --steps 1",
}


def onnx_bytes(shape, *nodes):
    x = helper.make_tensor_value_info("x", TensorProto.FLOAT, shape)
    y = helper.make_tensor_value_info("y", TensorProto.FLOAT, None)
    weight = helper.make_tensor("w", TensorProto.FLOAT, [4], [1, 2, 3, 4])
    graph = helper.make_graph(nodes or [helper.make_node("Mul", ["x", "w"], ["y"])], "net", [x], [y], [weight])
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)], ir_version=9).SerializeToString()


SOUND = onnx_bytes([2, 4])
CYCLE = [helper.make_node("Add", ["x", "y"], ["h"]), helper.make_node("Relu", ["h"], ["y"])]
LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"0" * 64 + b"\nsize 12\n"

# The content of the input, and a word that the error must have.
BAD_FILES = {
    "empty": (b"", "empty"),
    "cut off": (SOUND[: len(SOUND) // 2], "input"),
    "cut-off gzip": (gzip.compress(SOUND)[:-12], "cut off"),
    "noise": (random.Random(1).randbytes(4096), "input"),
    "prose": (b"Dear colleague, here is the model.\n", "input"),
    "LFS pointer": (LFS_POINTER, "git lfs pull"),
    "cyclic": (onnx_bytes([2, 4], *CYCLE), "cycl"),
    "overflowing": (onnx_bytes([2**40, 2**40, 4]), "input"),
    "negative": (onnx_bytes([2, -4]), "input"),
}


def assert_refused(pipefit, folder, command, word, *options):
    numpy.save(folder / "x.npy", numpy.ones((2, 4), "float32"))
    (folder / "kept").write_text("earlier result")
    process = pipefit(command, "input", *COMMANDS[command].split(), *options, cwd=folder, code=2, timeout=30)
    cause, *next_step = process.stderr.splitlines()
    assert cause.startswith("error: ") and word in process.stderr, process.stderr
    assert next_step and all(line.startswith("  ") for line in next_step), process.stderr
    assert "did not expect" not in process.stderr
    assert process.stdout == ""
    assert (folder / "kept").read_text() == "earlier result"
    assert {path.name for path in folder.iterdir()} <= {"input", "kept", "x.npy"}


@pytest.mark.parametrize("command", COMMANDS)
@pytest.mark.parametrize("fault", BAD_FILES)
def test_a_bad_file(pipefit, tmp_path, command, fault):
    if (command, fault) == ("train", "negative"):
        pytest.skip("train takes the sizes of the inputs from their data")
    content, word = BAD_FILES[fault]
    (tmp_path / "input").write_bytes(content)
    assert_refused(pipefit, tmp_path, command, word)


@pytest.mark.parametrize("command", COMMANDS)
def test_a_missing_file_and_a_directory(pipefit, tmp_path, command):
    assert_refused(pipefit, tmp_path, command, "No such file")
    (tmp_path / "input").mkdir()
    assert_refused(pipefit, tmp_path, command, "directory")


@pytest.mark.parametrize("command", COMMANDS)
@pytest.mark.parametrize("option", ["--dim=batch=-1", "--dim=batch=99999999999999999999", "--dim=batch", "--nonsense"])
def test_a_bad_option(pipefit, tmp_path, command, option):
    (tmp_path / "input").write_bytes(SOUND)
    assert_refused(pipefit, tmp_path, command, "nonsense" if option == "--nonsense" else "batch", option)


@pytest.mark.parametrize("command", sorted(set(COMMANDS) - {"measure"}))
def test_a_bad_regex(pipefit, tmp_path, command):
    (tmp_path / "input").write_bytes(SOUND)
    assert_refused(pipefit, tmp_path, command, "layer(", "--layer-regex", "layer(")


@pytest.mark.parametrize("command", ["plan", "report", "split", "run", "train", "diff"])
@pytest.mark.parametrize("size", ["lots", "-1GiB", "24G", "1e30"])
def test_a_bad_size(pipefit, tmp_path, command, size):
    (tmp_path / "input").write_bytes(SOUND)
    assert_refused(
        pipefit, tmp_path, command, size, f"--fail-above={size}" if command == "diff" else f"--memory={size}"
    )


@pytest.mark.parametrize("command", ["summary", "save", "plan", "report"])
def test_the_output_may_not_replace_the_input(pipefit, tmp_path, command):
    (tmp_path / "model.onnx").write_bytes(SOUND)
    assert "overwrite" in pipefit(command, "model.onnx", "-o", "./model.onnx", cwd=tmp_path, code=2).stderr
    assert (tmp_path / "model.onnx").read_bytes() == SOUND


@pytest.mark.parametrize("output", ["absent/result", ".", "/dev/full"])
def test_an_output_that_cannot_be_written(pipefit, tmp_path, output):
    (tmp_path / "model.onnx").write_bytes(SOUND)
    assert output in pipefit("summary", "model.onnx", "-o", output, cwd=tmp_path, code=2).stderr
