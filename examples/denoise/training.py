"""The noise, the loss and one training step."""

from typing import Any

import jax
import jax.numpy as jnp
import optax
from flax import nnx

from examples.denoise.unet import UNet

SHOT_NOISE, READ_NOISE = 0.02, 0.002  # the variance is SHOT_NOISE * signal + READ_NOISE
LEARNING_RATE = 4e-4

# The two halves that `nnx.split` makes of (model, optimizer).
Graph = nnx.GraphDef[tuple[UNet, nnx.Optimizer[UNet]]]
State = nnx.State[Any, Any]


def add_noise(clean: jax.Array, key: jax.Array) -> jax.Array:
    return clean + jnp.sqrt(SHOT_NOISE * clean + READ_NOISE) * jax.random.normal(key, clean.shape)


def psnr(image: jax.Array, clean: jax.Array) -> float:
    return float(-10 * jnp.log10(jnp.mean((image.clip(0, 1) - clean) ** 2)))


def optimizer_for(model: UNet, steps: int) -> nnx.Optimizer[UNet]:
    warmup = steps // 10
    schedule = optax.warmup_cosine_decay_schedule(0, LEARNING_RATE, warmup, steps + 1)
    transform = optax.chain(optax.clip_by_global_norm(1.0), optax.adam(schedule))
    return nnx.Optimizer(model, transform, wrt=nnx.Param)


def step(graph: Graph, state: State, clean: jax.Array, key: jax.Array) -> tuple[State, jax.Array]:
    """Returns the next state of (model, optimizer), and the loss."""
    model, optimizer = nnx.merge(graph, state, copy=True)
    noisy = add_noise(clean, key)
    loss, gradients = nnx.value_and_grad(lambda m: jnp.abs(m(noisy) - clean).mean())(model)
    optimizer.update(model, gradients)
    return nnx.state((model, optimizer)), loss


def jitted_step(graph: Graph, replicated: jax.NamedSharding) -> jax.stages.Wrapped:
    """`step` from the state, a batch and the step's number. It keeps the state on every device."""

    def training_step(state: State, clean: jax.Array, index: int) -> tuple[State, jax.Array]:
        return step(graph, state, clean, jax.random.key(1 + index))

    return jax.jit(training_step, donate_argnums=0, out_shardings=replicated)
