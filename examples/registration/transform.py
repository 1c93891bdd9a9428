"""A smooth transform, and its bending energy.

Positions are normalised as for `grid_sample`. A position p maps to A p + b + u(p), where the
displacement u is the cubic interpolant of a coarse grid of control vectors.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp

import jaxops


class Transform(NamedTuple):
    affine: jax.Array  # [A | b]
    controls: jax.Array  # (*sides, axes)

    @classmethod
    def identity(cls, control_sides: tuple[int, ...]) -> "Transform":
        axes = len(control_sides)
        return cls(jnp.eye(axes, axes + 1), jnp.zeros((*control_sides, axes)))

    def displacement(self, positions: jax.Array) -> jax.Array:
        return jaxops.grid_sample(self.controls, positions, mode="bicubic", padding_mode="border")

    def grid(self, size: tuple[int, ...]) -> jax.Array:
        """Where each pixel of an image of this size goes."""
        pixels = jaxops.affine_grid(jnp.eye(len(size), len(size) + 1), size=size)
        return jaxops.affine_grid(self.affine, size=size) + self.displacement(pixels)

    def bending_energy(self, positions: jax.Array) -> jax.Array:
        """The mean of the sum over i and j of |∂²u / ∂p_i ∂p_j|², at `positions` `(N, axes)`.

        Each point's displacement depends on its own position alone. So one tangent, with the same
        unit vector for all points, gives a partial derivative at all of them.
        """
        axes = positions.shape[-1]
        units = jnp.broadcast_to(jnp.eye(axes)[:, None], (axes, *positions.shape))

        def second_derivative(i: jax.Array, j: jax.Array) -> jax.Array:
            def slope(p: jax.Array) -> jax.Array:
                return jax.jvp(self.displacement, (p,), (i,))[1]

            return jax.jvp(slope, (positions,), (j,))[1]

        hessian = jax.vmap(jax.vmap(second_derivative, (None, 0)), (0, None))(units, units)
        return jnp.square(hessian).sum() / len(positions)
