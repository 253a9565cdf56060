"""Plans models from one whole-model compile, compiles each planned stage alone with JAX, and compares the bytes."""

import json
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import harness
import xla_models

TARGETS = {"inference": 0.02, "training": 0.05}


@dataclass(frozen=True)
class Stage:
    layers: str
    predicted: int
    compiled: int

    @property
    def error(self) -> float:
        return self.predicted / self.compiled - 1


@dataclass(frozen=True)
class Proof:
    pipefit: Path
    folder: Path
    model: xla_models.Model
    training: bool

    def compile(self, first: int, end: int) -> tuple[Path, int]:
        """The dump of a run of units and the bytes that XLA reserves for it. Each run is compiled once."""
        dump = self.folder / f"{first}-{end}"
        record = dump / "bytes"
        if not record.exists():
            lowered = xla_models.lower(self.model, first, end, training=self.training)
            memory = xla_models.compile_and_dump(lowered, dump).memory_analysis()
            shared = memory.alias_size_in_bytes
            total = memory.argument_size_in_bytes + memory.output_size_in_bytes + memory.temp_size_in_bytes - shared
            record.write_text(str(total))
        return dump, int(record.read_text())

    def ask(self, command: str, *options: object) -> Any:
        whole = self.compile(0, len(self.model.units))[0]
        return json.loads(harness.measure([self.pipefit, command, whole, *options, "--format=json"], repeats=1).stdout)

    def stages(self, devices: int) -> Iterator[Stage]:
        names = [layer["name"] for layer in self.ask("layers")["layers"]]
        if len(names) != len(self.model.units):
            raise SystemExit(f"expected {len(self.model.units)} layers, but pipefit found {names}")
        # A stage compiled alone holds one micro-batch.
        options = ["--training", "--micro-batches", 1] if self.training else []
        for stage in self.ask("plan", "--devices", devices, "--objective", "memory", *options)["stages"]:
            first, last = stage["layer_from"], stage["layer_to"]
            compiled = self.compile(names.index(first), names.index(last) + 1)[1]
            yield Stage(first if first == last else f"{first} to {last}", stage["mem"]["max_tile_mem"], compiled)


def main() -> None:
    parser = harness.argument_parser(__doc__)
    parser.add_argument("--models", nargs="+", choices=xla_models.MODELS, default=list(xla_models.MODELS))
    parser.add_argument("--modes", nargs="+", choices=TARGETS, default=list(TARGETS))
    parser.add_argument("--devices", nargs="+", type=int, default=[2, 4, 8])
    parser.add_argument("--keep", type=Path, help="a folder for the dumps; a later run reuses them")
    arguments = parser.parse_args()
    details, overview = [], []
    with tempfile.TemporaryDirectory() as temporary:
        for mode in arguments.modes:
            for name in arguments.models:
                folder = (arguments.keep or Path(temporary)) / f"{name}-{mode}"
                proof = Proof(arguments.pipefit, folder, xla_models.MODELS[name], mode == "training")
                for devices in arguments.devices:
                    stages = list(proof.stages(devices))
                    details += [
                        [name, mode, devices, each.layers, each.predicted, each.compiled, f"{each.error:+.2%}"]
                        for each in stages
                    ]
                    worst = max((each.error for each in stages), key=abs)
                    within = sum(abs(each.error) <= TARGETS[mode] for each in stages)
                    target = f"{TARGETS[mode]:.0%}: {harness.verdict(within == devices)}"
                    overview.append([name, mode, devices, f"{worst:+.2%}", f"{within} of {devices}", target])
    harness.print_table(["Model", "Mode", "Devices", "Layers", "Predicted bytes", "Compiled bytes", "Error"], details)
    harness.print_table(["Model", "Mode", "Devices", "Worst error", "Stages within target", "Target"], overview)


if __name__ == "__main__":
    main()
