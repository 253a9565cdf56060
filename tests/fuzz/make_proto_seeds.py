"""Writes the seeds of the hlo_proto and xla_trace fuzzers: tiny programs, as JAX compiles them."""

import tempfile
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp

SEEDS = Path(__file__).parent / "seeds"


def field(number: int, content: bytes) -> bytes:
    """A length-delimited Protobuf field."""
    header, length = [number << 3 | 2], len(content)
    while length > 127:
        header.append(length & 127 | 128)
        length >>= 7
    return bytes([*header, length]) + content


def scan(params: jax.Array, x: jax.Array) -> Any:
    return jax.lax.scan(lambda x, weight: (x @ weight, None), x, params)[0]


def training(params: jax.Array, x: jax.Array) -> Any:
    return params - jax.grad(lambda params: jnp.tanh(x @ params[0]).sum())(params)


def branches(params: jax.Array, x: jax.Array) -> Any:
    return jax.lax.cond(x[0, 0] > 0, lambda: params.at[0].set(x), lambda: params), jnp.convolve(x[0], x[1])


def main() -> None:
    jax.config.update("jax_hlo_source_file_canonicalization_regex", ".*/")
    jax.config.update("jax_traceback_in_locations_limit", 1)
    for name in ("hlo_proto", "xla_trace"):
        (SEEDS / name).mkdir(exist_ok=True)
    for function in (scan, training, branches):
        lowered = jax.jit(function, donate_argnums=() if function is scan else 0).lower(
            jnp.ones((3, 4, 4)), jnp.ones((4, 4))
        )
        with tempfile.TemporaryDirectory() as folder:
            lowered.compile({"xla_dump_to": folder, "xla_dump_hlo_as_proto": True})
            program = next(Path(folder).glob("*after_optimizations.hlo.pb")).read_bytes()
        (SEEDS / f"hlo_proto/{function.__name__}.pb").write_bytes(program)
        if function is scan:
            module = lowered.compiler_ir("hlo").as_serialized_hlo_module_proto()
            (SEEDS / "hlo_proto/bare_module.pb").write_bytes(module)
            event = field(2, field(2, b"jit_scan(1)") + field(5, field(6, program)))
            (SEEDS / "xla_trace/scan.pb").write_bytes(field(1, field(2, b"/host:metadata") + field(4, event)))


if __name__ == "__main__":
    main()
