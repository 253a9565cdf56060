"""Fixtures for the checks, which run the built program on real inputs and against outside oracles."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
PROGRAM = Path(os.environ.get("PIPEFIT", ROOT / "build/bin/pipefit"))
SHARED = Path(os.environ.get("PIPEFIT_SHARED", ROOT.parent / "shared"))


class Pipefit:
    path = PROGRAM

    def __call__(self, *arguments, code=0, timeout=120, **options):
        """Runs pipefit, checks its exit code (None accepts any) and returns the finished process."""
        options.setdefault("text", True)
        command = [str(self.path), *map(str, arguments)]
        process = subprocess.run(command, capture_output=True, timeout=timeout, check=False, **options)
        assert code is None or process.returncode == code, f"{command}\n{process.stderr}"
        return process

    def json(self, *arguments, **options):
        return json.loads(self(*arguments, "--format", "json", **options).stdout)


@pytest.fixture(scope="session")
def pipefit():
    return Pipefit()


@pytest.fixture(scope="session")
def root():
    return ROOT


@pytest.fixture(scope="session")
def shared():
    assert SHARED.is_dir(), f"{SHARED} is missing: set PIPEFIT_SHARED to the folder that holds corpus/"
    return SHARED


@pytest.fixture(scope="session")
def corpus(shared):
    return shared / "corpus"


@pytest.fixture(scope="session")
def inputs(shared, corpus, tmp_path_factory):
    """A small input of each format, as its path and the options that size it."""
    poplar = tmp_path_factory.mktemp("inputs") / "poplar"
    subprocess.run([sys.executable, shared / "poplar/make_profile.py", "small", poplar], check=True)
    return {
        "onnx": [corpus / "onnx/tiny-gpt2/model.onnx", "--dim", "batch=2", "--dim", "sequence=16"],
        "xla": [corpus / "xla/transformer/dump"],
        "poplar": [poplar],
        "checkpoint": [corpus / "checkpoints/gemma2", "--context", "512"],
        "placement": [corpus / "placement/layer-bert24_inference.json"],
    }


@pytest.fixture(params=["onnx", "xla", "poplar", "checkpoint", "placement"])
def any_input(request, inputs):
    """Runs a check once for each input format."""
    return inputs[request.param]
