"""Small Flax models that compile whole or one pipeline stage at a time.

A model is a list of named units: a front, repeated blocks and a head. A stage is a run of units.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp

Tree = Any
Unit = tuple[str, Callable[..., nn.Module]]


class Block(nn.Module):
    experts: int = 0

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        x = x + nn.MultiHeadDotProductAttention(num_heads=6)(nn.LayerNorm()(x))
        y, width = nn.LayerNorm()(x), x.shape[-1]
        if not self.experts:
            return x + nn.Dense(width)(nn.gelu(nn.Dense(4 * width)(y)))
        share, chosen = jax.lax.top_k(nn.softmax(nn.Dense(self.experts)(y)), 2)
        gates = (share[..., None] * jax.nn.one_hot(chosen, self.experts)).sum(axis=-2)
        up = self.param("up", nn.initializers.zeros, (self.experts, width, 2 * width))
        down = self.param("down", nn.initializers.zeros, (self.experts, 2 * width, width))
        hidden = nn.gelu(jnp.einsum("btw,ewh->bteh", y, up)) * gates[..., None]
        return x + jnp.einsum("bteh,ehw->btw", hidden, down)


class RotaryBlock(nn.Module):
    """As in Llama. The compiler shares its mask and its rotary table among all blocks."""

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        dense = functools.partial(nn.DenseGeneral, use_bias=False)
        y, (tokens, width) = nn.RMSNorm()(x), x.shape[1:]
        angles = jnp.arange(tokens)[:, None, None] * 1e4 ** -jnp.linspace(0, 1, 32)

        def rotated(heads: jax.Array) -> jax.Array:
            a, b = jnp.split(heads, 2, axis=-1)
            return jnp.concatenate(
                [a * jnp.cos(angles) - b * jnp.sin(angles), a * jnp.sin(angles) + b * jnp.cos(angles)], -1
            )

        query, key, value = (dense((heads, 64))(y) for heads in (4, 2, 2))
        x += dense(width, axis=(-2, -1))(
            jax.nn.dot_product_attention(rotated(query), rotated(key), value, is_causal=True)
        )
        y = nn.RMSNorm()(x)
        return x + dense(width)(nn.silu(dense(3 * width)(y)) * dense(3 * width)(y))


class Residual(nn.Module):
    channels: int

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        stride = 1 if x.shape[-1] == self.channels else 2
        y = nn.relu(nn.GroupNorm(8)(nn.Conv(self.channels, (3, 3), stride)(x)))
        y = nn.GroupNorm(8)(nn.Conv(self.channels, (3, 3))(y))
        return nn.relu(y + (x if stride == 1 else nn.Conv(self.channels, (1, 1), stride)(x)))


class Head(nn.Module):
    classes: int

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        return nn.Dense(self.classes)(x.mean(axis=(1, 2)) if x.ndim == 4 else nn.LayerNorm()(x))


class Chain(nn.Module):
    units: Sequence[Unit]

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        for name, make in self.units:
            x = make(name=name)(x)
        return x


class Stacked(nn.Module):
    """Blocks as one `scan` over stacked weights."""

    length: int

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        def body(block: Block, carry: jax.Array) -> tuple[jax.Array, None]:
            return block(carry), None

        scan = nn.scan(body, variable_axes={"params": 0}, split_rngs={"params": True}, length=self.length)
        return scan(Block(name="layers"), x)[0]


@dataclass(frozen=True)
class Model:
    units: tuple[Unit, ...]
    batch: jax.ShapeDtypeStruct
    scanned: bool = False

    def chain(self, first: int, end: int) -> Chain:
        units = self.units[first:end]
        blocks = sum(name.startswith("layers") for name, _ in units)
        if self.scanned and blocks:
            stack: Unit = ("stack", functools.partial(Stacked, blocks))
            front = int(first == 0)
            units = (*units[:front], stack, *units[front + blocks :])
        return Chain(units)


def language_model(experts: int = 0, *, scanned: bool = False) -> Model:
    blocks = [(f"layers_{i}", functools.partial(Block, experts * (i % 2))) for i in range(8)]
    units = (("embed", functools.partial(nn.Embed, 8000, 384)), *blocks, ("head", functools.partial(Head, 8000)))
    return Model(units, jax.ShapeDtypeStruct((4, 128), jnp.int32), scanned)


def rotary_model() -> Model:
    units: list[Unit] = [("embed", functools.partial(nn.Embed, 2000, 256))]
    units += [(f"layers_{i}", RotaryBlock) for i in range(8)]
    units.append(("head", functools.partial(Head, 2000)))
    return Model(tuple(units), jax.ShapeDtypeStruct((2, 192), jnp.int32))


def image_model(blocks: int = 8, channels: int = 48, side: int = 96) -> Model:
    stem = ("stem", functools.partial(nn.Conv, channels, (7, 7), 2))
    body = [(f"layers_{i}", functools.partial(Residual, channels << (i // 2))) for i in range(blocks)]
    units = (stem, *body, ("head", functools.partial(Head, 1000)))
    return Model(units, jax.ShapeDtypeStruct((8, side, side, 3), jnp.float32))


MODELS = {
    "transformer": language_model(),
    "convnet": image_model(),
    "moe": language_model(experts=4),
    "llama": rotary_model(),
    "transformer-scan": language_model(scanned=True),
}


def adam(params: Tree, mu: Tree, nu: Tree, grads: Tree) -> Tree:
    mu = jax.tree.map(lambda m, g: 0.9 * m + 0.1 * g, mu, grads)
    nu = jax.tree.map(lambda v, g: 0.999 * v + 0.001 * g * g, nu, grads)
    return jax.tree.map(lambda p, m, v: p - 1e-3 * m / (jnp.sqrt(v) + 1e-8), params, mu, nu), mu, nu


def trace(chain: Chain, x: jax.ShapeDtypeStruct) -> tuple[jax.ShapeDtypeStruct, Tree]:
    """The shapes of a chain's result and parameters."""
    shapes: tuple[jax.ShapeDtypeStruct, Tree] = jax.eval_shape(chain.init_with_output, jax.random.key(0), x)
    return shapes


def lower(model: Model, first: int, end: int, *, training: bool) -> jax.stages.Lowered:
    """Units `first` up to `end` as a program of their own.

    A training stage takes its input and its result's gradient (the last stage takes labels). It returns its result
    (the last, the loss), its input's gradient (unless it is the first) and its donated state after one Adam step.
    """
    chain = model.chain(first, end)
    x = trace(model.chain(0, first), model.batch)[0]
    y, params = trace(chain, x)
    is_last = end == len(model.units)

    def infer(params: Tree, x: jax.Array) -> Tree:
        return chain.apply(params, x)

    def train(params: Tree, mu: Tree, nu: Tree, x: jax.Array, target: jax.Array) -> Tree:
        def forward(params: Tree, value: jax.Array = x) -> Tree:
            result = chain.apply(params, value)
            if not is_last:
                return result
            return -jnp.take_along_axis(nn.log_softmax(result), target[..., None], -1).mean()

        result, pull_back = jax.vjp(forward, params, x) if first else jax.vjp(forward, params)
        grads, *input_gradient = pull_back(jnp.ones(()) if is_last else target)
        return *adam(params, mu, nu, grads), result, input_gradient

    if not training:
        return jax.jit(infer).lower(params, x)
    target = jax.ShapeDtypeStruct(y.shape[:-1], jnp.int32) if is_last else y
    return jax.jit(train, donate_argnums=(0, 1, 2)).lower(params, params, params, x, target)


def compile_and_dump(lowered: jax.stages.Lowered, folder: Path) -> jax.stages.Compiled:
    """The program is never run, so its machine code is left unoptimised. That leaves its buffers as they are."""
    options = {"xla_dump_hlo_as_text": True, "xla_dump_hlo_as_proto": True, "xla_backend_optimization_level": 0}
    return lowered.compile({"xla_dump_to": str(folder), **options})
