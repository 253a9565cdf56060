"""JAX programs that are not in the corpus, each with one of the things that an XLA reader must get right."""

import functools
from dataclasses import dataclass

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
import xla_models
from flax import nnx
from flax.training.train_state import TrainState

jax.config.update("jax_num_cpu_devices", 4)

DEPTH, WIDTH, HIDDEN, ROWS = 5, 64, 96, 40
LAYER_BYTES = 2 * WIDTH * HIDDEN * 4


@dataclass(frozen=True)
class Program:
    lowered: jax.stages.Lowered
    layer_bytes: int = LAYER_BYTES  # Of one block's weights on one device.
    moments: int = 0  # Copies of the weights that the optimiser keeps; none for inference.


def array(*shape, dtype=jnp.float32):
    return jax.ShapeDtypeStruct(shape, dtype)


def block(weights, x):
    return x + jnp.tanh(x @ weights["up"]) @ weights["down"]


def listed_weights():
    return {"layers": [{"up": array(WIDTH, HIDDEN), "down": array(HIDDEN, WIDTH)} for _ in range(DEPTH)]}


def stacked_weights(axis=0):
    shapes = {"up": [WIDTH, HIDDEN], "down": [HIDDEN, WIDTH]}
    return {name: array(*shape[:axis], DEPTH, *shape[axis:]) for name, shape in shapes.items()}


def in_turn(params, x, layer=block):
    for index, weights in enumerate(params["layers"]):
        with jax.named_scope(f"layer_{index}"):
            x = layer(weights, x)
    return x


def scanned(params, x, axis=0, layer=block, **options):
    stacks = jax.tree.map(lambda stack: jnp.moveaxis(stack, axis, 0), params)
    return jax.lax.scan(lambda x, weights: (layer(weights, x), None), x, stacks, **options)[0]


def inference(forward, params, **options):
    def infer(params, x):
        return forward(params, x)

    return jax.jit(infer, **options).lower(params, array(ROWS, WIDTH))


def adam_step(forward, params, x=None, **options):
    def step(params, mu, nu, x):
        loss, grads = jax.value_and_grad(lambda params: (forward(params, x) ** 2).mean())(params)
        return *xla_models.adam(params, mu, nu, grads), loss

    options.setdefault("donate_argnums", (0, 1, 2))
    return jax.jit(step, **options).lower(params, params, params, x or array(ROWS, WIDTH))


def scan_on(axis):
    return Program(inference(functools.partial(scanned, axis=axis), stacked_weights(axis)))


def scan_training(axis=0, layer=block):
    return Program(adam_step(functools.partial(scanned, axis=axis, layer=layer), stacked_weights(axis)), moments=2)


def indexed_loop():
    def forward(params, x):
        return jax.lax.fori_loop(0, DEPTH, lambda i, x: block(jax.tree.map(lambda stack: stack[:, i], params), x), x)

    return Program(inference(forward, stacked_weights(1)))


def conditionals():
    def layer(weights, x):
        branches = [functools.partial(block, weights), jnp.sin, lambda x: x @ (x.T @ x)]
        x = jax.lax.switch(jnp.argmax(x[0, :3]), branches, x)
        return jax.lax.cond(x.sum() > 0, jnp.cos, lambda x: jnp.sort(x, axis=0), x)

    return Program(inference(functools.partial(in_turn, layer=layer), listed_weights()))


def custom_calls():
    def layer(weights, x):
        return block(weights, x) @ jnp.linalg.cholesky(x.T @ x)

    return Program(inference(functools.partial(in_turn, layer=layer), listed_weights()))


def nested_jit():
    layer = functools.partial(in_turn, layer=jax.jit(block))
    return Program(adam_step(layer, listed_weights()), moments=2)


def donated_cache():
    def decode(params, cache, x, position):
        def layer(x, state):
            weights, past = state
            past = jax.lax.dynamic_update_slice(past, x, (position, 0))
            return block(weights, x @ past.T @ past), past

        return jax.lax.scan(layer, x, (params, cache))

    arguments = stacked_weights(), array(DEPTH, 200, WIDTH), array(1, WIDTH), array(dtype=jnp.int32)
    return Program(jax.jit(decode, donate_argnums=1).lower(*arguments))


def sharding(*axes):
    return jax.NamedSharding(jax.sharding.Mesh(jax.devices(), ("devices",)), jax.P(*axes))


def tensor_parallel():
    split = {"layers": [{"up": sharding(None, "devices"), "down": sharding("devices")}] * DEPTH}
    return Program(inference(in_turn, listed_weights(), in_shardings=(split, sharding())), LAYER_BYTES // 4)


def fully_sharded_scan():
    split = sharding(None, "devices")
    options = {"in_shardings": (split, split, split, sharding("devices")), "out_shardings": (split,) * 3 + (None,)}
    return Program(adam_step(scanned, stacked_weights(), **options), LAYER_BYTES // 4, moments=2)


class Mlp(nn.Module):
    @nn.compact
    def __call__(self, x):
        hidden = nn.gelu(nn.Dense(HIDDEN, use_bias=False, dtype=jnp.bfloat16)(x))
        return x + nn.Dense(WIDTH, use_bias=False, dtype=jnp.bfloat16)(hidden)


class Tower(nn.Module):
    @nn.compact
    def __call__(self, x):
        for _ in range(DEPTH):
            x = Mlp()(x)
        return x


def flax_train_state():
    """Flax's own names, mixed precision, and Optax's clipping and AdamW in a TrainState."""

    def create(x):
        optimizer = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(1e-3))
        return TrainState.create(apply_fn=Tower().apply, params=Tower().init(jax.random.key(0), x), tx=optimizer)

    def step(state, batch):
        grads = jax.grad(lambda params: (state.apply_fn(params, batch) ** 2).mean())(state.params)
        return state.apply_gradients(grads=grads)

    batch = array(ROWS, WIDTH)
    return Program(jax.jit(step, donate_argnums=0).lower(jax.eval_shape(create, batch), batch), moments=2)


def nnx_module():
    class Layer(nnx.Module):
        def __init__(self, rngs):
            self.up = nnx.Linear(WIDTH, HIDDEN, use_bias=False, rngs=rngs)
            self.down = nnx.Linear(HIDDEN, WIDTH, use_bias=False, rngs=rngs)

        def __call__(self, x):
            return x + self.down(jnp.tanh(self.up(x)))

    graph, state = nnx.split(nnx.eval_shape(lambda: nnx.Sequential(*(Layer(nnx.Rngs(0)) for _ in range(DEPTH)))))
    return Program(adam_step(lambda params, x: nnx.merge(graph, params)(x), state), moments=2)


def unnamed_layers():
    def forward(params, x):
        return functools.reduce(lambda x, weights: block(weights, x), params["layers"], x)

    return Program(adam_step(forward, listed_weights()), moments=2)


PROGRAMS = {
    "scan-axis-0": lambda: scan_on(0),
    "scan-axis-1": lambda: scan_on(1),
    "scan-axis-2": lambda: scan_on(2),
    "scan-reversed": lambda: Program(inference(functools.partial(scanned, reverse=True), stacked_weights())),
    "indexed-loop": indexed_loop,
    "scan-training": scan_training,
    "scan-training-axis-1": lambda: scan_training(axis=1),
    "scan-remat": lambda: scan_training(layer=jax.checkpoint(block)),
    "adam": lambda: Program(adam_step(in_turn, listed_weights()), moments=2),
    "adam-not-donated": lambda: Program(adam_step(in_turn, listed_weights(), donate_argnums=()), moments=2),
    "remat": lambda: Program(
        adam_step(functools.partial(in_turn, layer=jax.checkpoint(block)), listed_weights()), moments=2
    ),
    "nested-jit": nested_jit,
    "unnamed-layers": unnamed_layers,
    "conditionals": conditionals,
    "custom-calls": custom_calls,
    "donated-cache": donated_cache,
    "tensor-parallel": tensor_parallel,
    "fully-sharded-scan": fully_sharded_scan,
    "flax-train-state": flax_train_state,
    "nnx": nnx_module,
}
