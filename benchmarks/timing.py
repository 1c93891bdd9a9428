"""Compiles, checks and times the contenders of one problem."""

import collections
import dataclasses
import functools
import importlib.util
import itertools
import statistics
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from benchmarks.case import Arrays, JaxContender, Pass, Problem, PyTree, TorchContender

_BATCHES = 5
_MAX_CALLS = 200
# Relative to the largest value. float32 runs at default precision, so products may use TF32.
_TOLERANCE = {"float32": 5e-3, "float16": 1e-2, "bfloat16": 5e-2, "int32": 0}
_KINKED_TOLERANCE = 5e-2  # one jump in a thousand moves a norm by 3%
_PENALTY_SCALE = 2.0**-8  # so that a float16 kernel's gradient does not overflow


def wall_ms(call: Callable[[], Any], wait: Callable[[Any], Any], seconds: float) -> float:
    """Warms up, then queues many calls and waits once; the median of several such batches."""

    def batch(calls: int) -> float:
        start = time.perf_counter()
        for _ in range(calls):
            result = call()
        wait(result)
        return (time.perf_counter() - start) / calls

    batch(2)
    calls = max(1, min(_MAX_CALLS, int(seconds / _BATCHES / batch(1))))
    return 1e3 * statistics.median(batch(calls) for _ in range(_BATCHES))


class Compiled:
    """A contender under `jax.jit`, with every array an argument and every result returned."""

    def __init__(self, contender: JaxContender, pass_: Pass) -> None:
        def first_and_rest(arrays: Arrays) -> PyTree:
            first, *rest = jax.tree.leaves(contender.function(arrays))
            return first, rest

        def with_gradients(arrays: Arrays, dy: jax.Array | None = None) -> PyTree:
            variables = {k: v for k, v in arrays.items() if k not in contender.constants}
            y, pull_back, rest = jax.vjp(
                lambda v: first_and_rest(arrays | v), variables, has_aux=True
            )
            return y, pull_back(2 * y if dy is None else dy), rest

        def penalty(variables: Arrays, arrays: Arrays) -> jax.Array:
            """The squared norm of some gradients of sum(y²) / 2."""
            arrays = arrays | variables
            chosen = {name: arrays[name] for name in contender.penalised}
            y, pull_back = jax.vjp(lambda chosen: first_and_rest(arrays | chosen)[0], chosen)
            gradients = jax.tree.leaves(pull_back(y))
            return (
                _PENALTY_SCALE
                * jnp.stack([jnp.square(g.astype(jnp.float32)).sum() for g in gradients]).sum()
            )

        def with_penalty(arrays: Arrays) -> PyTree:
            variables = {k: v for k, v in arrays.items() if k not in contender.constants}
            return jax.value_and_grad(penalty)(variables, arrays)

        self.arguments: tuple[Any, ...] = (contender.arrays,)
        function: Callable[..., Any] = contender.function
        if pass_ == "fwd+bwd":
            function = contender.with_backward or with_gradients
        elif pass_ == "penalty":
            function = with_penalty
        self.is_training_step = function is contender.with_backward
        with jax.enable_x64(contender.x64):
            if function is with_gradients and not contender.squared:
                y, _ = jax.eval_shape(first_and_rest, contender.arrays)
                self.arguments += (jax.random.normal(jax.random.key(1), y.shape, y.dtype),)
            lowered = jax.jit(function).lower(*self.arguments)
        self.executable = lowered.compile(contender.compiler_options)

    def __call__(self) -> PyTree:
        return self.executable(*self.arguments)

    def measure(self, seconds: float) -> dict[str, Any]:
        memory = self.executable.memory_analysis()
        assert memory is not None
        figures = {
            "wall_ms": wall_ms(self, jax.block_until_ready, seconds),
            "temp_mib": memory.temp_size_in_bytes / 2**20,
        }
        if jax.default_backend() != "gpu":
            return figures
        kernels = self.kernel_ms()
        return figures | {"device_ms": sum(kernels.values()), "kernels": kernels}

    def kernel_ms(self) -> dict[str, float]:
        """Device time by kernel, from CUPTI. It leaves out memsets and copies."""
        from jax.experimental.mosaic.gpu import profiler

        calls, times = 5, collections.defaultdict[str, float](float)
        timed: Any = profiler.measure(self.executable, aggregate=False, iterations=calls)
        for name, ms in itertools.chain(*timed(*self.arguments)[1]):
            times[name] += ms / calls
        return times


@functools.partial(jax.jit, static_argnums=0)
def _relative_error(order: float, got: jax.Array, expected: jax.Array) -> jax.Array:
    if not jnp.issubdtype(got.dtype, jnp.floating):
        return (got != expected).any()
    got, expected = got.astype(jnp.float32).ravel(), expected.astype(jnp.float32).ravel()
    error = jnp.linalg.norm(got - expected, order)
    return jnp.where(error == 0, 0, error / jnp.linalg.norm(expected, order))


def _followed_by(function: Callable[[Any], Any], contender: JaxContender) -> JaxContender:
    return dataclasses.replace(
        contender, function=lambda arrays: function(contender.function(arrays))
    )


def _errors(got: Compiled, expected: Compiled, problem: Problem) -> list[tuple[str, bool, float]]:
    """For each result: its name, whether it is a gradient that can jump, and its error."""
    results = [contender() for contender in (got, expected)]
    if got.is_training_step:  # the reference keeps no state
        results = [result[:2] for result in results]
    errors = []
    for (path, one), other in zip(
        jax.tree.leaves_with_path(results[0]), jax.tree.leaves(results[1]), strict=True
    ):
        jumps = (problem.has_kinks or problem.has_ties) and len(path) > 1
        error = _relative_error(2 if jumps or problem.has_ties else jnp.inf, one, other)
        errors.append((jax.tree_util.keystr(path), jumps, float(error)))
    return errors


def _check(ours: Compiled, reference: Compiled, dtype: str, problem: Problem) -> None:
    kinked_tolerance = _KINKED_TOLERANCE
    if ours.is_training_step and problem.exact:
        rounded, reference = reference, Compiled(problem.exact, "fwd+bwd")
        kinked_tolerance = 2 * max(error for *_, error in _errors(rounded, reference, problem))
    for name, jumps, error in _errors(ours, reference, problem):
        if not error <= (kinked_tolerance if jumps else _TOLERANCE[dtype]):
            raise AssertionError(f"result{name} is off by {error:.2g}")


def _measure_torch(contender: TorchContender, pass_: Pass, seconds: float) -> dict[str, Any] | None:
    if importlib.util.find_spec("torchvision") is None:
        return None
    import torch

    on_gpu = jax.default_backend() == "gpu"
    if on_gpu and not torch.cuda.is_available():
        return None
    torch.set_float32_matmul_precision("high")  # TF32, as JAX's default allows
    function, tensors = contender.build()
    if contender.compiled:
        torch.compiler.reset()  # or it would take a second shape as a sign that shapes vary
        function = torch.compile(function)
    tensors = [t.to("cuda" if on_gpu else "cpu") for t in tensors]
    variables = [
        t.requires_grad_(pass_ != "fwd") for t in tensors[: len(tensors) - contender.constants]
    ]
    try:
        dy = torch.randn_like(function(*tensors))
    except NotImplementedError:  # it has no kernel for this dtype
        return None

    def call() -> PyTree:
        y = function(*tensors)
        return y if pass_ == "fwd" else torch.autograd.grad(y, variables, dy)

    figures = {"wall_ms": wall_ms(call, lambda _: on_gpu and torch.cuda.synchronize(), seconds)}
    torch.cuda.empty_cache()
    return figures


def measure(
    problem: Problem, dtype: str, pass_: Pass, seconds: float, *, peers: bool, check: bool = True
) -> dict[str, dict[str, Any]]:
    """The figures of each contender that can run here, by name."""
    ours = Compiled(problem.ours, pass_)
    reference = (check or peers) and problem.reference and Compiled(problem.reference, pass_)
    if check and problem.reference and (invariant := problem.invariant):
        pair = (problem.ours, problem.reference)
        checked = [Compiled(_followed_by(invariant, contender), pass_) for contender in pair]
        _check(checked[0], checked[1], dtype, problem)
    elif check and reference:
        _check(ours, reference, dtype, problem)
    figures = {"jaxops": ours.measure(seconds)}
    if not peers:
        return figures
    if reference:
        figures["reference"] = reference.measure(seconds)
    for name, peer in () if pass_ == "penalty" else problem.peers.items():
        if isinstance(peer, JaxContender):
            figures[name] = Compiled(peer, pass_).measure(seconds)
        elif measured := _measure_torch(peer, pass_, seconds):
            figures[name] = measured
    return figures
