"""Registers a moving image or volume to a fixed one, with a penalty on the bending energy."""

import argparse
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import scipy.ndimage
from matplotlib.figure import Figure

import jaxops
from examples.command_line import (
    parse_with_output,
    positive_int,
    positive_number,
    print_backend,
    read_or_stop,
)
from examples.registration import images
from examples.registration.transform import Transform

BLURS = (0.03, 0.01, 0)  # as shares of the longest side; coarse to fine avoids local minima
PENALTY_POINTS = 1024  # drawn afresh in each step
GRID_LINES = 16


def warp(moving: jax.Array, transform: Transform, size: tuple[int, ...]) -> jax.Array:
    return jaxops.grid_sample(moving[..., None], transform.grid(size), padding_mode="border")[
        ..., 0
    ]


def register(
    fixed: np.ndarray, moving: np.ndarray, controls: int, stiffness: float, steps: int
) -> Transform:
    optimiser = optax.adam(optax.cosine_decay_schedule(5e-3, steps * len(BLURS), 0.05))

    @jax.jit
    def step(
        transform: Transform, state: optax.OptState, pair: list[jax.Array], key: jax.Array
    ) -> tuple[Transform, optax.OptState]:
        def loss(transform: Transform) -> jax.Array:
            points = jax.random.uniform(key, (PENALTY_POINTS, fixed.ndim), minval=-1)
            mismatch = jnp.square(warp(pair[1], transform, fixed.shape) - pair[0]).mean()
            return mismatch + stiffness * transform.bending_energy(points)

        updates, state = optimiser.update(jax.grad(loss)(transform), state)
        return optax.apply_updates(transform, updates), state

    transform = Transform.identity((controls,) * fixed.ndim)
    state = optimiser.init(transform)
    for blur in BLURS:
        pair = [
            jnp.asarray(scipy.ndimage.gaussian_filter(image, blur * max(image.shape)))
            for image in (fixed, moving)
        ]
        for key in jax.random.split(jax.random.key(0), steps):
            transform, state = step(transform, state, pair, key)
    return transform


def draw(fixed: np.ndarray, views: dict[str, jax.Array], grid: jax.Array, path: Path) -> None:
    """Of a volume, it draws the middle slice across the last axis."""

    def shown(array: np.ndarray | jax.Array) -> np.ndarray:
        return np.asarray(array if fixed.ndim == 2 else array[:, :, fixed.shape[2] // 2])

    figure = Figure(figsize=(10.5, 7.2), layout="constrained")
    top, bottom = figure.subplots(2, 3, subplot_kw={"xticks": [], "yticks": []})
    for panel, (name, image) in zip(top, ({"Fixed": fixed} | views).items(), strict=True):
        panel.imshow(shown(image), cmap="gray")
        panel.set_title(name)
    # The last two coordinates of a position are those along the slice's columns and rows.
    for coordinate in np.moveaxis(shown(grid)[..., -2:], -1, 0):
        bottom[0].contour(coordinate, np.linspace(-1, 1, GRID_LINES), colors="k", linestyles="-")
    bottom[0].set(title="Transform", aspect="equal", ylim=top[0].get_ylim())
    for panel, (name, image) in zip(bottom[1:], views.items(), strict=True):
        panel.imshow(shown(image - fixed), cmap="RdBu", vmin=-2, vmax=2)
        panel.set_title(f"{name} less fixed")
    figure.savefig(path)


def read_pair(paths: list[Path]) -> list[images.Image]:
    fixed, moving = pair = [read_or_stop(images.read, path) for path in paths]
    if fixed.values.ndim != moving.values.ndim:
        shapes = f"{moving.values.shape} to {fixed.values.shape}"
        sys.exit(f"Cannot register shape {shapes}: only one is a volume.")
    return pair


def main() -> None:
    parser = argparse.ArgumentParser("python -m examples.registration", description=__doc__)
    source, add = parser.add_mutually_exclusive_group(), parser.add_argument
    source.add_argument(
        "--pair",
        nargs=2,
        type=Path,
        metavar=("FIXED", "MOVING"),
        help="pictures, NIfTI or .npy, of one modality and about the same field of view",
    )
    source.add_argument(
        "--volume", action="store_true", help="the bundled brain, not the photograph"
    )
    add("--size", type=positive_int, help="the longest side to work at: 256, or 64 for volumes")
    add("--controls", type=positive_int, default=10, help="control points along each axis")
    add("--stiffness", type=positive_number, default=1e-4, help="the bending energy's weight")
    add("--steps", type=positive_int, default=100, help="at each of three scales")
    options = parse_with_output(parser, "registration.png")
    print_backend()

    if options.pair:
        pair = read_pair(options.pair)
    else:
        pair = [images.Image(a, a.dtype, None) for a in images.example_pair(2 + options.volume)]
    size = options.size or (256 if pair[0].values.ndim == 2 else 64)
    fixed, moving = (images.standardised(image.values, size) for image in pair)
    transform = register(fixed, moving, options.controls, options.stiffness, options.steps)

    unmoved = Transform.identity(transform.controls.shape[:-1])
    views = {
        name: jax.jit(warp, static_argnums=2)(moving, own, fixed.shape)
        for name, own in (("Moving", unmoved), ("Registered", transform))
    }
    for name, image in views.items():
        print(f"{name}: rms difference {np.sqrt(np.mean(np.square(image - fixed))):.3f}")
    draw(fixed, views, transform.grid(fixed.shape), options.output)
    full_size = jax.jit(warp, static_argnums=2)(pair[1].values, transform, pair[0].values.shape)
    print(
        f"Saved {options.output} and {images.write(options.output, np.asarray(full_size), *pair)}"
    )


if __name__ == "__main__":
    main()
