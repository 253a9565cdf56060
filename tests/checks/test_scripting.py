"""What a build script relies on: config files, pipes, repeatable output, and the worked example."""

import csv
import gzip
import io
import os
import pty
import shutil
import subprocess

import pytest
from onnx import load, save

CONFIG = """\
# Shared by every command.
devices = 3
memory = "24 GiB"
format = "json"

[dim]
batch = 2
sequence = 16
"""
OPTIONS = ["--devices", "3", "--memory", "24 GiB", "--format", "json"]


@pytest.fixture
def model(inputs):
    return inputs["onnx"][0]


@pytest.fixture
def with_config(pipefit, model, tmp_path):
    def run(content, command, *options, code=0):
        (tmp_path / "pipefit.toml").write_bytes(content if isinstance(content, bytes) else content.encode())
        return pipefit(command, model, "--config", tmp_path / "pipefit.toml", *options, code=code)

    return run


@pytest.mark.parametrize(
    "content",
    [
        CONFIG,
        "\ufeff" + CONFIG.replace("\n", "\r\n"),
        CONFIG.replace("\n", "\r"),
        CONFIG.replace(" ", "\u00a0"),
        CONFIG.replace('"', "").replace("devices", "--DEVICES").replace(" = ", "="),
        CONFIG.split("[dim]")[0] + 'dim = ["batch=2", "sequence=16"]',
        CONFIG.replace("devices = 3", "devices = 5") + "[plan]\ndevices = 3  # wins\n[report]\ndevices = 4\n",
    ],
)
def test_a_config_file_stands_for_its_options(pipefit, inputs, with_config, content):
    assert with_config(content, "plan").stdout == pipefit("plan", *inputs["onnx"], *OPTIONS).stdout


def test_a_command_takes_only_the_options_that_it_has(pipefit, inputs, with_config):
    assert with_config(CONFIG, "layers").stdout == pipefit("layers", *inputs["onnx"], "--format", "json").stdout


def test_the_command_line_overrides_the_config_file(pipefit, model, with_config):
    changes = ["--devices", "2", "--dim", "batch=4"]
    expected = pipefit("plan", model, *changes, "--dim", "sequence=16", *OPTIONS[2:]).stdout
    assert with_config(CONFIG, "plan", *changes).stdout == expected


def test_a_config_file_takes_lists_and_flags(pipefit, inputs, with_config):
    content = CONFIG.replace('"24 GiB"', '["1 GiB", "2GiB", 3000000]\ntraining = true\nmicro_batches = 6')
    options = ["--memory", "1 GiB,2GiB,3000000", "--training", "--micro-batches", "6", "--format", "json"]
    assert with_config(content, "plan").stdout == pipefit("plan", *inputs["onnx"], *options).stdout


@pytest.mark.parametrize(
    ("content", "word"),
    [
        ("memmory = 1\n" + CONFIG, "memmory"),
        (CONFIG + "[plans]\ndevices = 2\n", "plans"),
        (CONFIG + "[layers]\ndevices = 2\n", "devices"),
        ("devices = 2\n" + CONFIG, "devices"),
        ("devices: 2\n" + CONFIG, "devices"),
        (CONFIG.replace('"24 GiB"', ""), "memory"),
        (CONFIG.encode("utf-16"), "UTF-8"),
    ],
)
def test_a_mistake_in_a_config_file_is_named(with_config, content, word):
    message = with_config(content, "plan", code=2).stderr
    assert word in message and "pipefit.toml" in message


def test_an_empty_limit_is_an_error_and_not_no_limit(pipefit, inputs, with_config):
    assert "--memory" in pipefit("plan", *inputs["onnx"], "--memory", "", code=2).stderr
    assert "--memory" in with_config(CONFIG.replace("24 GiB", ""), "plan", code=2).stderr


def test_a_missing_config_file_is_an_error(pipefit, inputs):
    assert "absent.toml" in pipefit("summary", *inputs["onnx"], "--config", "absent.toml", code=2).stderr


def test_the_name_of_the_output_file_sets_its_format(pipefit, inputs, tmp_path):
    for options, style in [([], "csv"), (["--format", "json"], "json")]:
        assert pipefit("layers", *inputs["onnx"], *options, "-o", tmp_path / "layers.CSV").stdout == ""
        assert (tmp_path / "layers.CSV").read_text() == pipefit("layers", *inputs["onnx"], "--format", style).stdout


def zstd(content):
    return subprocess.run(["zstd"], input=content, capture_output=True, check=True).stdout


@pytest.mark.parametrize(("suffix", "compress"), [("", bytes), (".gz", gzip.compress), (".zst", zstd)])
def test_input_from_a_pipe_or_a_compressed_file(pipefit, inputs, tmp_path, suffix, compress):
    single_files = [
        inputs["onnx"],
        inputs["placement"],
        [next(inputs["xla"][0].glob("*.pb"))],
        [inputs["checkpoint"][0] / "config.json"],
    ]
    for path, *options in single_files:
        packed = tmp_path / (path.name + suffix)
        packed.write_bytes(compress(path.read_bytes()))
        expected = pipefit("layers", path, *options, "--format", "csv").stdout
        assert pipefit("layers", packed, *options, "--format", "csv").stdout == expected
        with packed.open("rb") as stream:
            assert pipefit("layers", "-", *options, "--format", "csv", stdin=stream).stdout == expected


@pytest.mark.parametrize("kind", ["xla", "poplar", "checkpoint"])
def test_a_folder_of_compressed_files(pipefit, inputs, tmp_path, kind):
    folder = inputs[kind][0]
    packed, scratch = tmp_path / folder.name, tmp_path / "scratch"
    packed.mkdir()
    scratch.mkdir()
    for path in folder.iterdir():
        (packed / (path.name + ".gz")).write_bytes(gzip.compress(path.read_bytes(), 1))
    assert pipefit("summary", packed, env={"TMPDIR": scratch}).stdout == pipefit("summary", folder).stdout
    assert not list(scratch.iterdir())


def test_output_does_not_depend_on_threads_locale_or_folder(pipefit, any_input, tmp_path):
    def on_one_core():
        os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})

    elsewhere = {"cwd": tmp_path, "env": {"LC_ALL": "de_DE.UTF-8", "TZ": "Asia/Tokyo"}, "preexec_fn": on_one_core}
    for command in ("ops --format json", "plan --devices 3 --format json", "report --devices 3 -o -"):
        arguments = [*command.split(), *any_input]
        assert pipefit(*arguments, **elsewhere).stdout == pipefit(*arguments).stdout, command


@pytest.mark.parametrize(("command", "code"), [("ops", 0), ("report -o -", 0), ("plan --devices 2 --memory 1KiB", 1)])
def test_a_closed_pipe_is_quiet_and_keeps_the_exit_code(pipefit, inputs, command, code):
    reader, writer = os.pipe()
    os.close(reader)
    arguments = [pipefit.path, "--quiet", *command.split(), *inputs["onnx"]]
    process = subprocess.run(arguments, stdout=writer, stderr=subprocess.PIPE, check=False)
    os.close(writer)
    assert (process.returncode, process.stderr) == (code, b"")


def on_a_terminal(arguments, environment):
    screen, terminal = pty.openpty()
    subprocess.run(arguments, stdout=terminal, env=environment, check=True)
    text = os.read(screen, 65536)
    os.close(terminal)
    os.close(screen)
    return text


def test_colour_is_only_for_a_terminal_that_wants_it(pipefit, inputs):
    arguments = [pipefit.path, "layers", *inputs["onnx"]]
    assert b"\x1b[" in on_a_terminal(arguments, {"TERM": "xterm"})
    assert b"\x1b" not in on_a_terminal(arguments, {"TERM": "xterm", "NO_COLOR": "1"})
    assert b"\x1b" not in on_a_terminal([*arguments, "--format", "csv"], {"TERM": "xterm"})
    assert "\x1b" not in pipefit(*arguments[1:]).stdout


@pytest.mark.parametrize(("style", "separator"), [("csv", ","), ("tsv", "\t")])
def test_names_stay_text_in_a_spreadsheet(pipefit, inputs, tmp_path, style, separator):
    model, options = load(inputs["onnx"][0]), inputs["onnx"][1:]
    names = ['=SUM(1,"2")', "+1", "-1", "@name"]
    for index, node in enumerate(model.graph.node):
        node.name = f"{names[index * len(names) // len(model.graph.node)]}#{index}"
        del node.metadata_props[:]
    save(model, tmp_path / "model.onnx")
    options += ["--layer-regex", "^(.*)#", "--format", style]
    for command in ("ops", "layers", "communication", "plan --devices 4", f"diff {tmp_path}/model.onnx"):
        text = pipefit(*command.split(), tmp_path / "model.onnx", *options).stdout
        rows = list(csv.reader(io.StringIO(text), delimiter=separator))
        cells = {cell for row in rows for cell in row}
        assert len({len(row) for row in rows}) == 1
        assert {"'" + name for name in names} <= cells, command
        assert not [cell for cell in cells if cell.startswith(tuple("=+-@"))]


def test_the_worked_example_fails_a_build_when_the_model_stops_fitting(pipefit, root, tmp_path):
    folder = shutil.copytree(root / "examples/memory-gate", tmp_path / "gate")
    environment = {"PATH": f"{pipefit.path.parent}:{os.environ['PATH']}"}

    def gate(layers, hidden=512):
        shape = f"--layers {layers} --hidden {hidden} --heads 8 --vocabulary 32000 --causal --dynamic --no-weights"
        pipefit("example", "transformer", *shape.split(), "-o", folder / "model.onnx")
        command = ["./check-memory", "model.onnx"]
        return subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, check=False)

    assert gate(12).returncode == 0
    assert (folder / "baseline.pfit").exists()
    assert gate(12).returncode == 0
    grown = gate(13)
    assert grown.returncode == 1 and "Above the limit" in grown.stdout
    too_large = gate(12, hidden=2048)
    assert too_large.returncode == 1 and "--devices" in too_large.stdout
    assert "Does not fit" in (folder / "memory-report.html").read_text()
