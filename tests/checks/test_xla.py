"""The XLA reader against the compiler's own figures: on the corpus, and on programs that JAX compiles here."""

import json
import os
import re
import subprocess
import sys

import jax
import pytest
import xla_accuracy
import xla_models
import xla_programs

CORPUS = [
    "convnet",
    "moe",
    "transformer",
    "transformer-scan",
    "transformer-scan-train",
    "transformer-sharded",
    "transformer-train",
]
KINDS = {"argument": "arguments", "output": "outputs", "alias": "aliases", "temp": "temporaries"}


def figures(summary):
    return {kind: summary["figures"]["xla"][name] for kind, name in KINDS.items()}


def analysis(compiled):
    return {kind: getattr(compiled.memory_analysis(), f"{kind}_size_in_bytes") for kind in KINDS}


def stated_total(dump):
    return int(re.search(r"Total bytes used: (\d+)", next(dump.glob("*-buffer-assignment.txt")).read_text())[1])


def blocks(pipefit, path):
    return [layer for layer in pipefit.json("layers", path)["layers"] if layer["block"]]


@pytest.mark.parametrize("name", CORPUS)
def test_corpus_totals_are_the_compilers(pipefit, corpus, name):
    dump = corpus / "xla" / name / "dump"
    truth = json.loads((dump.parent / "truth.json").read_text())
    summary = pipefit.json("summary", dump)
    assert (summary["peak"], summary["origin"]) == (truth["total"], "compiler")
    assert figures(summary) == {kind: truth[kind] for kind in KINDS}
    assert sum(summary["roles"].values()) == truth["total"]
    assert summary["at_peak"]["live_bytes"] + summary["at_peak"]["fragmentation"] == truth["total"]
    assert any(re.fullmatch(r"xla_programs.py:\d+", row["source"]) for row in summary["at_peak"]["tensors"])
    assert len(blocks(pipefit, dump)) == truth["blocks"]
    assert pipefit.json("summary", next(dump.glob("*.hlo.pb"))) == summary

    estimate = pipefit.json("summary", "-", input=next(dump.glob("*optimizations.txt")).read_text())
    assert estimate["origin"] == "estimated"
    assert estimate["peak"] == pytest.approx(truth["total"], rel=0.002)


@pytest.mark.parametrize("name", xla_programs.PROGRAMS)
def test_fresh_programs(pipefit, tmp_path, name):
    program = xla_programs.PROGRAMS[name]()
    compiled = xla_models.compile_and_dump(program.lowered, tmp_path)
    summary = pipefit.json("summary", tmp_path)
    assert summary["peak"] == stated_total(tmp_path)
    assert figures(summary) == analysis(compiled)
    assert pipefit.json("summary", next(tmp_path.glob("*after_optimizations.hlo.pb"))) == summary

    weights = xla_programs.DEPTH * program.layer_bytes
    assert summary["role_totals"]["weights"] == weights
    assert summary["role_totals"]["optimizer_state"] == pytest.approx(program.moments * weights, abs=16)
    assert (summary["role_totals"]["gradients"] >= weights) == (program.moments > 0)
    found = blocks(pipefit, tmp_path)
    assert [layer["roles"]["weights"] for layer in found] == [program.layer_bytes] * xla_programs.DEPTH
    for layer in found:
        assert layer["roles"]["optimizer_state"] == pytest.approx(program.moments * program.layer_bytes, abs=16)

    estimate = pipefit.json("summary", "-", input=compiled.as_text())
    assert estimate["peak"] == pytest.approx(summary["peak"], rel=0.01)


@pytest.mark.parametrize("name", ["transformer-train", "transformer-scan-train", "convnet"])
def test_plans_are_the_best_of_all_splits(pipefit, corpus, name):
    dump = corpus / "xla" / name / "dump"
    options = ["--objective", "memory", *(["--training", "--micro-batches", 4] if "train" in name else [])]
    count = len(pipefit.json("layers", dump)["layers"])
    splits = [pipefit.json("plan", dump, "--split", f"{k},{count - k}", *options) for k in range(1, count)]
    plan = pipefit.json("plan", dump, "--devices", 2, *options)
    assert plan["optimal"]
    assert plan["bottleneck"] == min(split["bottleneck"] for split in splits)


@pytest.mark.parametrize("mode", xla_accuracy.TARGETS)
def test_stages_compile_to_their_predictions(pipefit, tmp_path, mode):
    """Residual blocks, which XLA fuses across the cuts."""
    model = xla_models.image_model(blocks=3, channels=16, side=40)
    for stage in xla_accuracy.Proof(pipefit.path, tmp_path, model, mode == "training").stages(3):
        assert abs(stage.error) <= xla_accuracy.TARGETS[mode], stage


def test_a_profilers_trace_has_the_compilers_figures(pipefit, tmp_path):
    lowered = xla_programs.scan_on(0).lowered
    compiled = lowered.compile()
    arguments = jax.tree.map(lambda each: jax.numpy.zeros(each.shape), lowered.args_info[0])
    with jax.profiler.trace(tmp_path):
        compiled(*arguments).block_until_ready()
    summary = pipefit.json("summary", tmp_path, "--module", "jit_infer")
    assert (summary["origin"], figures(summary)) == ("compiler", analysis(compiled))


def test_gpu_traces(pipefit, corpus):
    trace = corpus / "third-party/tracelens/conv-mi300.xplane.pb"
    summary = pipefit.json("summary", trace)
    assert (summary["name"], summary["origin"]) == ("jit_forward_3d_conv", "compiler")
    # A bfloat16 convolution of [1, 16, 32, 60, 104] with [5120, 16, 1, 2, 2], padded by one.
    assert figures(summary)["argument"] == 2 * (16 * 32 * 60 * 104 + 5120 * 16 * 2 * 2)
    assert figures(summary)["output"] == 2 * 5120 * 34 * 31 * 53
    assert "--module" in summary["notes"][0]
    assert pipefit.json("summary", trace, "--module", "jit__normal(11)")["peak"] < summary["peak"]
    assert pipefit.json("summary", trace.with_name("attention.xplane.pb"))["role_totals"]["gradients"] > 0


def test_a_cut_off_dump_names_its_line(pipefit, corpus):
    text = next((corpus / "xla/moe/dump").glob("*optimizations.txt")).read_text()
    part = text[: len(text) // 2].rstrip()
    assert f"line {len(part.splitlines())}: the file is cut off" in pipefit("summary", "-", input=part, code=2).stderr


def test_the_manuals_snippet_and_commands(pipefit, root, tmp_path):
    manual = (root / "docs/xla.md").read_text()
    (tmp_path / "step.py").write_text(re.search(r"```python\n(.*?)```", manual, re.S)[1])
    flags = re.search(r'XLA_FLAGS="(.*?)"', manual)[1]
    environment = {**os.environ, "XLA_FLAGS": flags}
    subprocess.run([sys.executable, "step.py"], cwd=tmp_path, env=environment, check=True)
    commands = re.findall(r"^pipefit (.*)", re.search(r"```sh\n(.*?)```", manual, re.S)[1], re.M)
    assert len(commands) >= 3
    for command in commands:
        pipefit(*command.split(), cwd=tmp_path)
    assert len(blocks(pipefit, tmp_path / "dump")) == 8
