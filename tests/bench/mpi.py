"""Starts local ranks with the mpirun of the MPI library that pipefit was built with."""

import re
import subprocess
from pathlib import Path


def launcher(pipefit: Path, ranks: int) -> list[str]:
    runtime = pipefit.resolve().with_name("pipefit-runtime")
    libraries = subprocess.run(["ldd", runtime], capture_output=True, text=True, check=True).stdout
    library = re.search(r"libmpi\.so\S* => (\S+)", libraries)
    beside = Path(library[1]).parent.parent / "bin/mpirun" if library else None
    program = str(beside) if beside and beside.exists() else "mpirun"
    return [program, "--allow-run-as-root", "--oversubscribe", "-n", str(ranks)]
