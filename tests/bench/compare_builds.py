"""Runs this build and another on the corpus, and shows each command whose output or exit code differs.

For a change that must leave every result as it is.
"""

import difflib
import hashlib
import json
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from harness import ROOT, argument_parser

FRAMEWORKS = ["poptorch", "layers-per-ipu", "torch", "megatron", "vllm", "sglang", "accelerate", "llama.cpp"]
VIEWS = ["summary", "summary --format json", "layers", "layers --format json", "ops --format csv", "affinity"]
PLANS = [
    "",
    "--devices 3 --format json",
    "--devices 1..5 --device l4",
    "--devices 3 --memory 1MiB",
    "--memory 600MiB --format json",
    "--devices 2 --objective time --device a100,l4 --bandwidth 10GB/s --format json",
    "--devices 3 --solver greedy",
    "--devices 3 --training --format json",
    "--devices 3 --schedule gpipe --memory 900MiB --reserve 1MiB --usable-fraction 0.9",
    "--devices 2 --recompute all --precision bf16 --optimizer sgd --format json",
    "--devices 4 --recompute auto --memory 40GiB --zero 3 --data-parallel 8",
    "--devices 2 --chunks 2 --format json",
    "--devices 2 --chunks 3 --recompute auto --memory 300GiB",
    "--devices 2 --device ipu-mk2",
    "--devices 4000",
    "--split 1,1",
    "--devices 2 --freeze embed --format json",
]
CHECKPOINT_PLANS = [
    "--devices 8 --device h100 --maximize cache --emit vllm --tensor-parallel 2",
    "--devices 8 --memory 180GB --maximize context --format json",
    "--devices 2 --weight-type q4_k --cache-type q8_0 --context 999999 --expert-parallel 2",
    "--devices 2 --weight-type int4 --training",
    "--devices 2 --tensor-parallel 7",
    "--devices 2 --weight-type nothing",
    "--devices 2 --dim cache_tokens=100 --dim batch_tokens=7",
]
SLIPS = (
    "--devices x|--devices 2,,3|--memory 24G|--memory 23,5GiB|--memory 0|--usable-fraction 2|--bandwidth 5gb|"
    "--objective size|--zero 1|--chunks 2 --schedule gpipe|--device nothing|--emit nothing|--reserve 1GB|"
    "--devices 3 --memory 1GB,2GB|--devices 2..3 --emit torch|--maximize batch|--maximize x --memory 1GB|"
    "--chunks 2 --devices 3 --micro-batches 4|--split 0,0|--split 6,6 --devices 3|--layer-regex nothing|--dim x=1|"
    "--granularity op --recompute all|--solver greedy --chunks 2|--loss nothing|--time-limit -1|"
    "--maximize batch --memory 1GB --devices 2|--plan absent.json|--micro-batches 1,024|--help"
)


def models(corpus: Path, poplar: Path) -> Iterator[tuple[str, str]]:
    """Each model's kind, and the arguments that name and size it."""
    for path in sorted(corpus.glob("onnx/*/model.onnx")):
        yield "graph", f"{path} --dim batch=2,sequence=32" + (",decoder_sequence=16" if "t5" in str(path) else "")
    yield from (("graph", str(path)) for path in sorted(corpus.glob("third-party/*/*.onnx")))
    yield from (("program", str(path)) for path in [*sorted(corpus.glob("xla/*/dump")), *sorted(poplar.iterdir())])
    yield from (("checkpoint", str(path)) for path in sorted(corpus.glob("checkpoints/*")))
    for pattern in ("layer-bert24*", "layer-resnet50*", "operator-bert_l-3*"):
        yield from (("workload", str(path)) for path in sorted(corpus.glob("placement/" + pattern)))


def commands(corpus: Path, poplar: Path) -> Iterator[str]:
    """Shell lines, in which $P is the program."""
    for kind, model in models(corpus, poplar):
        yield from (f"$P {view} {model}" for view in VIEWS)
        yield from (f"$P plan {model} {plan}" for plan in PLANS + (CHECKPOINT_PLANS if kind == "checkpoint" else []))
        yield from (f"$P plan {model} --devices 2 --emit {framework}" for framework in FRAMEWORKS)
        yield f"$P report {model} --devices 3 -o r.html; grep id=.data r.html | md5sum"
        reopen = "$P summary m.pfit; $P plan m.pfit --devices 2 --training; $P diff m.pfit"
        yield f"$P save {model} -o m.pfit; {reopen} {model}"
        yield f"$P plan {model} --devices 2 --device l4 -o p.json; $P plan {model} --plan p.json --memory 9MB"
        if "tiny-bert" in model or "convnet" in model or kind == "checkpoint":
            yield f"$P plan {model} --devices 2 --granularity op --format json"
    yield from (f"$P plan {ROOT}/data/sample.onnx --dim batch=1,sequence=8 {slip}" for slip in SLIPS.split("|"))
    yield from (f"$P {command} --help" for command in ("summary", "save", "diff", "split", "run", "train", "measure"))
    yield f"$P popliner {poplar}/small/profile.pop {poplar}/small/debug.cbor --solve --layer-breakdown"


def result_of(program: Path, command: str) -> str:
    with tempfile.TemporaryDirectory() as folder:
        line = f"P='{program.resolve()}'; {command}; echo exit $?"
        run = subprocess.run(line, shell=True, cwd=folder, capture_output=True, check=False)
    return re.sub(r"(?m)^[a-z_ ]+: \d+%\n", "", (run.stdout + run.stderr).decode(errors="replace"))  # Progress.


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("other", type=Path, help="the other build's pipefit")
    parser.add_argument("--only", default="", help="a pattern for the commands to run")
    arguments = parser.parse_args()
    # The other build's results are kept, as it is usually the same from one run to the next.
    kept = ROOT / "build/compared" / hashlib.sha256(arguments.other.read_bytes()).hexdigest()[:16]
    for name in ("small", "training"):
        if not (kept / "poplar" / name).exists():
            script = arguments.shared / "poplar/make_profile.py"
            subprocess.run([sys.executable, script, name, kept / "poplar" / name], check=True)
    store = kept / "results.json"
    before: dict[str, str] = json.loads(store.read_text()) if store.exists() else {}

    def differences(command: str) -> list[str]:
        if command not in before:
            before[command] = result_of(arguments.other, command)
        lines = before[command].splitlines(), result_of(arguments.pipefit, command).splitlines()
        return list(difflib.unified_diff(*lines, lineterm="", n=0))[2:]

    chosen = [
        each for each in commands(arguments.shared / "corpus", kept / "poplar") if re.search(arguments.only, each)
    ]
    with ThreadPoolExecutor(2) as pool:
        differing = [pair for pair in zip(chosen, pool.map(differences, chosen), strict=True) if pair[1]]
    store.write_text(json.dumps(before))
    for command, lines in differing:
        print(command, *lines[:20], sep="\n    ")
    print(f"{len(differing)} of {len(chosen)} commands differ")
    sys.exit(1 if differing else 0)


if __name__ == "__main__":
    main()
