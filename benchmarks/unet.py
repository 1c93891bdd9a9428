"""A whole training step of the demo's UNet, with each deformable layer beside the plain one."""

import functools

import jax
from flax import nnx

from benchmarks.case import Arrays, Case, JaxContender, Problem, PyTree, Size
from examples.denoise import training
from examples.denoise.unet import LAYERS, UNet


def _step(layer: str, clean: jax.Array) -> JaxContender:
    model = UNet(layer, nnx.Rngs(0))
    # A fresh layer's offsets are zero, which is the cheapest case. These are of a few pixels.
    for name in ("offset_predictor", "kernel_offset_predictor"):
        if predictor := getattr(model.last, name, None):
            spread = 2.0 if name == "offset_predictor" else 0.5
            predictor.bias[...] = spread * jax.random.normal(jax.random.key(0), (18,))
            predictor.kernel[...] = jax.random.normal(jax.random.key(1), predictor.kernel.shape)
    graph, state = nnx.split((model, training.optimizer_for(model, steps=1000)))

    def step(arrays: Arrays) -> PyTree:
        return training.step(graph, arrays["state"], arrays["clean"], arrays["key"])

    return JaxContender(step, {"state": state, "clean": clean, "key": jax.random.key(0)})


def _problem(layer: str, dtype: str, size: Size) -> Problem:
    batch, side = (2, 64) if size.small else (4, 512)
    shape = (batch - 1, side - 1, side - 3, 4) if size.unaligned else (batch, side, side, 4)
    clean = jax.random.uniform(jax.random.key(0), shape, dtype)
    return Problem(clean.size, _step(layer, clean), None, {"plain": _step("plain", clean)})


CASES = [
    Case(f"step_{layer}", ("float32",), functools.partial(_problem, layer), ("step",))
    for layer in LAYERS
    if layer != "plain"
]
