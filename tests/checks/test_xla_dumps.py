"""Dump folders as the newest JAX writes them, and with files missing or damaged."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest


@pytest.fixture(scope="module")
def dumps(root, tmp_path_factory):
    python = Path(os.environ.get("PIPEFIT_NEWEST_JAX", root / ".deps/jax")) / "bin/python"
    assert python.exists(), f"{python} is missing: run scripts/environment jax, or set PIPEFIT_NEWEST_JAX"
    folder = tmp_path_factory.mktemp("newest-jax")
    subprocess.run([python, root / "tests/checks/dump_with_jax.py", folder], check=True)
    return folder


@pytest.fixture(params=["inference", "training", "scan", "scan-training"])
def dump(request, dumps, tmp_path):
    return shutil.copytree(dumps / request.param, tmp_path / "dump")


def test_totals_are_the_newest_compilers(pipefit, dump):
    truth = json.loads((dump / "truth.json").read_text())
    summary = pipefit.json("summary", dump)
    assert summary["origin"] == "compiler"
    assert {kind: summary["figures"]["xla"][kind] for kind in truth["figures"]} == truth["figures"]
    layers = pipefit.json("layers", dump)["layers"]
    assert [layer["roles"]["weights"] for layer in layers if layer["block"]] == truth["block_bytes"]
    assert pipefit.json("summary", "-", input=truth["text"])["peak"] == pytest.approx(summary["peak"], rel=0.05)

    # Each form must be read by itself, or one could stand in for the other unseen.
    for form in ("*after_optimizations.txt", "*after_optimizations.hlo.pb"):
        assert pipefit.json("summary", next(dump.glob(form))) == summary
    for optional in [*dump.glob("*-values.txt"), *dump.glob("*.pb")]:
        optional.unlink()
    assert pipefit.json("summary", dump) == summary


def test_an_assignment_with_no_total_is_refused_if_it_lacks_the_temporaries(pipefit, dump):
    for optional in [*dump.glob("*-values.txt"), *dump.glob("*.pb")]:
        optional.unlink()
    path = next(dump.glob("*-buffer-assignment.txt"))
    text = path.read_text()
    path.write_text(text[: text.rindex("allocation ", 0, text.index("preallocated-temp"))])
    assert "the file is cut off" in pipefit("summary", dump, code=2).stderr


@pytest.mark.parametrize("damaged", ["*after_optimizations.txt", "*-buffer-assignment.txt"])
def test_the_proto_stands_in_for_a_damaged_text(pipefit, dump, damaged):
    whole = pipefit.json("summary", dump)
    path = next(dump.glob(damaged))
    path.write_bytes(path.read_bytes()[:500])
    summary = pipefit.json("summary", dump)
    note = summary["notes"].pop(0)
    assert "after_optimizations.hlo.pb" in note and path.name in note
    assert summary == whole

    next(dump.glob("*after_optimizations.hlo.pb")).write_bytes(b"")
    assert path.name in pipefit("summary", dump, code=2).stderr
