"""No command destroys what it reads, trusts a damaged checkpoint, or leaves temporary files behind."""

import gzip
import json
import os
import resource
import shutil
import signal
import subprocess
import time
import zlib
from contextlib import contextmanager

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper
from safetensors.numpy import load_file, save_file

TRAIN = "train m.onnx --input x=x.npy --target y.npy --loss mse --optimizer adam --lr 0.01"
RUN = "run m.onnx --input x=x.npy"


@pytest.fixture
def folder(tmp_path, pipefit):
    """A model of two layers with its weights in m.data, its arrays, a plan and a config file."""
    random = np.random.default_rng(0)
    weights = [numpy_helper.from_array(random.normal(0, 0.1, (32, 32)).astype("f"), f"w{n}") for n in range(2)]
    nodes = [
        helper.make_node("MatMul", ["x", "w0"], ["a/b"], "/layers.0/MatMul"),
        helper.make_node("Neg", ["a/b"], ["a_b"], "/layers.0/Neg"),
        helper.make_node("MatMul", ["a_b", "w1"], ["y"], "/layers.1/MatMul"),
    ]
    ends = [[helper.make_tensor_value_info(name, TensorProto.FLOAT, [4, 32])] for name in "xy"]
    graph = helper.make_graph(nodes, "net", *ends, weights)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)], ir_version=9)
    onnx.save(model, tmp_path / "m.onnx", save_as_external_data=True, location="m.data")
    for name in "xy":
        np.save(tmp_path / f"{name}.npy", random.normal(size=(4, 32)).astype("f"))
    (tmp_path / "options.toml").write_text("devices = 2\n")
    pipefit("plan", "m.onnx", "--devices", 2, "-o", "plan.json", cwd=tmp_path)
    return tmp_path


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def assert_refused(pipefit, folder, command, words="would overwrite the input", **options):
    before = contents(folder)
    process = pipefit("--quiet", *command.split(), cwd=folder, code=2, timeout=30, **options)
    assert process.stderr.startswith("error: ") and words in process.stderr, process.stderr
    assert process.stdout == ""
    assert contents(folder) == before


# The runs are far too long to finish, so they pass only if they are refused first.
ENDLESS_TRAIN = f"{TRAIN} --steps 100000000 --plan plan.json --config options.toml"
ENDLESS_RUN = "run m.onnx --random-inputs --micro-batches 1000000 --plan plan.json --config options.toml"


@pytest.mark.parametrize("victim", ["m.onnx", "m.data", "x.npy", "y.npy", "plan.json", "options.toml"])
@pytest.mark.parametrize("option", ["-o", "--save-model", "--save-graph", "--trace", "--resume --checkpoint"])
def test_train_overwrites_nothing_that_it_reads(pipefit, folder, option, victim):
    assert_refused(pipefit, folder, f"{ENDLESS_TRAIN} {option} {victim}")


@pytest.mark.parametrize(
    "command",
    [
        f"{ENDLESS_TRAIN} --fetch y",
        f"{ENDLESS_RUN} -o plan.json",
        f"{ENDLESS_RUN} --trace m.data",
        f"{ENDLESS_RUN} --trace options.toml",
        f"{RUN} -o x.npy",
        "run m.onnx --input x=y.npy --output-dir .",
        "measure m.onnx --input x=x.npy -o x.npy",
        "measure m.onnx -o timed.pfit --trace m.data",
        "summary m.onnx -o m.data",
        "save m.onnx -o m.data",
        "diff m.onnx m.onnx -o m.data",
        "report m.onnx --plan plan.json -o plan.json",
        "plan m.onnx --plan plan.json -o plan.json --format csv",
        "example transformer --config options.toml -o options.toml",
    ],
)
def test_nor_does_any_other_command(pipefit, folder, command):
    assert_refused(pipefit, folder, command)


def test_however_it_is_spelled_linked_or_packed(pipefit, folder):
    (folder / "soft").symlink_to("m.data")
    (folder / "hard").hardlink_to(folder / "m.data")
    (folder / "here").symlink_to(".")
    (folder / "m.onnx.gz").write_bytes(gzip.compress((folder / "m.onnx").read_bytes()))
    for output in ("soft", "hard", "here/m.data", f"../{folder.name}/m.data", "m.onnx.gz"):
        assert_refused(pipefit, folder, f"summary m.onnx.gz -o {output}")
    with (folder / "m.onnx").open("rb") as model:
        assert_refused(pipefit, folder, "summary - -o m.onnx", stdin=model)


@pytest.mark.parametrize(
    ("kind", "patterns"),
    [
        ("poplar", ["profile.pop", "debug.cbor"]),
        ("xla", ["*after_optimizations.txt", "*buffer-assignment.txt", "*.hlo.pb"]),
        ("checkpoint", ["config.json"]),
    ],
)
def test_the_files_of_a_folder_are_inputs_too(pipefit, inputs, tmp_path, kind, patterns):
    copy = shutil.copytree(inputs[kind][0], tmp_path / "input")
    for pattern in patterns:
        victim = max(copy.glob(pattern), key=lambda path: path.stat().st_size)
        assert_refused(pipefit, tmp_path, f"summary input -o input/{victim.name}")


def test_so_are_shards_and_their_index(pipefit, tmp_path):
    shards = {f"layers.{n}.weight": f"model-0000{n + 1}-of-00002.safetensors" for n in range(2)}
    for name, shard in shards.items():
        save_file({name: np.ones((4, 4), "f")}, tmp_path / shard)
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))
    for victim in ["model.safetensors.index.json", *shards.values()]:
        assert_refused(pipefit, tmp_path, f"summary . -o {victim}")


def test_split_keeps_what_it_read_in_its_folder(pipefit, folder):
    shutil.copy(folder / "plan.json", folder / "manifest.json")
    assert_refused(pipefit, folder, "split m.onnx --plan manifest.json -o .")
    shutil.copy(folder / "m.onnx", folder / "stage_1.onnx")
    assert_refused(pipefit, folder, "split stage_1.onnx --devices 1 -o .")
    for _ in range(2):
        pipefit("split", "m.onnx", "--plan", "plan.json", "-o", ".", cwd=folder)


def test_two_results_never_share_a_file(pipefit, folder):
    assert_refused(pipefit, folder, f"{RUN} -o same --trace ./same", "two results")
    assert_refused(pipefit, folder, f"{RUN} --output-dir out -o out/y.npy", "two results")
    pipefit(*f"{TRAIN} --steps 0 --fetch a/b --fetch a_b --output-dir out".split(), cwd=folder)
    assert np.array_equal(np.load(folder / "out/a_b_.npy"), -np.load(folder / "out/a_b.npy"))


def test_a_plan_can_be_updated_in_place(pipefit, folder):
    pipefit("plan", "m.onnx", "--plan", "plan.json", "--memory", "1GiB", "-o", "plan.json", cwd=folder)
    assert "memory" in json.loads((folder / "plan.json").read_text())["options"]


def test_a_damaged_checkpoint_is_refused(pipefit, folder):
    command = f"{TRAIN} --checkpoint state --resume --steps"
    pipefit(*command.split(), 2, cwd=folder)
    sound = (folder / "state").read_bytes()
    assert load_file(folder / "state")["checksum"].tolist() == [zlib.crc32(sound[:-4])]
    middle = len(sound) // 2
    flipped = sound[:middle] + bytes([sound[middle] ^ 1]) + sound[middle + 1 :]
    for damaged in (sound[:-4096] + bytes(4096), flipped, sound.replace(b'"0.01"', b'"0.02"')):
        (folder / "state").write_bytes(damaged)
        assert_refused(pipefit, folder, f"{command} 4", "checksum")
    (folder / "state").write_bytes(sound)
    pipefit(*command.split(), 4, cwd=folder)
    assert len(load_file(folder / "state")["losses"]) == 4


def wait_until(condition, process):
    deadline = time.monotonic() + 30
    while not condition():
        assert process.poll() is None and time.monotonic() < deadline
        time.sleep(0.01)


@contextmanager
def started(pipefit, folder, command, ignored=()):
    def set_signals():
        for number in (signal.SIGINT, signal.SIGHUP):
            signal.signal(number, signal.SIG_IGN if number in ignored else signal.SIG_DFL)

    environment = os.environ | {"TMPDIR": str(folder)}
    arguments = [pipefit.path, "--quiet", *command.split()]
    with subprocess.Popen(
        arguments, cwd=folder, env=environment, stdin=subprocess.PIPE, preexec_fn=set_signals
    ) as process:
        try:
            yield process
        finally:
            process.kill()


def leftovers(folder):
    return [path.name for path in folder.iterdir() if "pipefit" in path.name]


SAVING = f"{TRAIN} --steps 100000000 --checkpoint state --checkpoint-every 1 --resume"


def test_one_run_at_a_time_has_a_checkpoint(pipefit, folder):
    (folder / "link").symlink_to("state")
    with started(pipefit, folder, SAVING) as first:
        wait_until((folder / "state").exists, first)
        second = pipefit(*SAVING.replace("state", "link").split(), cwd=folder, code=2, timeout=30)
        assert "another run is using" in second.stderr
    steps = len(load_file(folder / "state")["losses"]) + 1
    pipefit(*SAVING.replace("100000000", str(steps)).split(), cwd=folder)
    assert not list(folder.glob("*.lock"))


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_a_signal_ends_the_command_and_leaves_nothing(pipefit, folder, number):
    with started(pipefit, folder, "summary -") as process:
        wait_until(lambda: list(folder.glob("pipefit-*/stdin")), process)
        process.send_signal(number)
        assert process.wait(30) == -number
    with started(pipefit, folder, SAVING) as process:
        wait_until((folder / "state").exists, process)
        process.send_signal(number)
        assert process.wait(30) == 130
    assert not leftovers(folder)


def test_training_under_nohup_outlives_its_terminal(pipefit, folder):
    with started(pipefit, folder, SAVING, ignored=[signal.SIGHUP]) as process:
        wait_until((folder / "state").exists, process)
        process.send_signal(signal.SIGHUP)
        with pytest.raises(subprocess.TimeoutExpired):
            process.wait(0.5)


@pytest.mark.parametrize("command", ["report m.onnx -o plan.json", "summary m.gz", f"{TRAIN} --steps 1 --checkpoint c"])
def test_a_limit_on_file_size_is_an_error_that_leaves_nothing(pipefit, folder, command):
    (folder / "m.gz").write_bytes(gzip.compress(bytes(100_000)))
    before = contents(folder)
    process = pipefit(
        *command.split(),
        cwd=folder,
        code=2,
        env=os.environ | {"TMPDIR": str(folder)},
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096)),
    )
    assert "ulimit -f" in process.stderr
    assert contents(folder) == before and not leftovers(folder)


@pytest.mark.parametrize("command", ["split m.onnx --devices 2 -o stages", f"{TRAIN} --steps 1 --save-model t.onnx"])
@pytest.mark.parametrize(("place", "warns"), [("private/key", True), ("hub/models--a--b/blobs/0f", False)])
def test_weights_linked_from_elsewhere_are_named(pipefit, folder, tmp_path_factory, command, place, warns):
    assert "is a link" not in pipefit(*command.split(), cwd=folder).stderr
    target = tmp_path_factory.mktemp("elsewhere") / place
    target.parent.mkdir(parents=True)
    shutil.move(folder / "m.data", target)
    (folder / "m.data").symlink_to(target)
    assert (f"m.data is a link to {target}" in pipefit(*command.split(), cwd=folder).stderr) == warns
