"""Dumps small programs into FOLDER/<name>, each with JAX's own figures in truth.json. It needs nothing but JAX."""

import json
import sys
from pathlib import Path

import jax
import jax.numpy as jnp

DEPTH, WIDTH, HIDDEN = 4, 64, 96
KINDS = {"argument": "arguments", "output": "outputs", "alias": "aliases", "temp": "temporaries"}


def array(*shape):
    return jax.ShapeDtypeStruct(shape, jnp.float32)


def block(weights, x):
    return x + jnp.tanh(x @ weights["up"]) @ weights["down"]


def in_turn(params, x):
    for index, weights in enumerate(params["layers"]):
        with jax.named_scope(f"layer_{index}"):
            x = block(weights, x)
    return x


def scanned(params, x):
    return jax.lax.scan(lambda x, weights: (block(weights, x), None), x, params)[0]


def training(forward):
    def step(params, x):
        loss, grads = jax.value_and_grad(lambda params: (forward(params, x) ** 2).mean())(params)
        return jax.tree.map(lambda weight, grad: weight - 0.1 * grad, params, grads), loss

    return jax.jit(step, donate_argnums=0)


def main(folder):
    listed = {"layers": [{"up": array(WIDTH, HIDDEN), "down": array(HIDDEN, WIDTH)}] * DEPTH}
    stacked = {"up": array(DEPTH, WIDTH, HIDDEN), "down": array(DEPTH, HIDDEN, WIDTH)}
    programs = {
        "inference": (jax.jit(in_turn), listed),
        "training": (training(in_turn), listed),
        "scan": (jax.jit(scanned), stacked),
        "scan-training": (training(scanned), stacked),
    }
    for name, (function, params) in programs.items():
        options = {"xla_dump_to": str(folder / name), "xla_dump_hlo_as_text": True, "xla_dump_hlo_as_proto": True}
        compiled = function.lower(params, array(40, WIDTH)).compile(options)
        figures = {ours: getattr(compiled.memory_analysis(), f"{kind}_size_in_bytes") for kind, ours in KINDS.items()}
        truth = {"figures": figures, "block_bytes": [2 * WIDTH * HIDDEN * 4] * DEPTH, "text": compiled.as_text()}
        (folder / name / "truth.json").write_text(json.dumps(truth))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
