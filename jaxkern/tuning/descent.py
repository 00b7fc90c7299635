"""Descent on the objective. Each generator yields every evaluation, and whether it is a step.

The line search is in Python, because `optax.lbfgs` traces the loss inside its own, which rules out
warm starts, a history and Ctrl-C.
"""

import functools
from collections.abc import Iterator
from typing import Any, TypeAlias

import jax
import numpy as np
import optax

from jaxkern.tuning.objective import Evaluation, Objective

Steps: TypeAlias = Iterator[tuple[Evaluation, bool]]

# No coordinate moves further in one step: a factor of 7 on a logarithmic scale.
_LONGEST_STEP = 2.0
# Evaluations in a row that gain less than the tolerance, before descent stops.
_LBFGS_PATIENCE = 3
_OPTAX_PATIENCE = 15


def lbfgs(objective: Objective, current: Evaluation, tol: float) -> Steps:
    """L-BFGS with backtracking. `tol` is a gain in nats over the whole data set."""
    state, idle = _initial_memory(current.point), 0
    while idle < _LBFGS_PATIENCE:
        gradient = objective.gradient(current)
        if not np.isfinite(gradient).all() or not gradient.any():
            return
        step, state = _direction(gradient, state, current.point)
        step = -np.asarray(step)
        if not step @ gradient < 0:
            # A kink gave negative curvature. Forget it.
            step, state = _direction(gradient, _initial_memory(current.point), current.point)
            step = -np.asarray(step)
        step = step * min(1.0, _LONGEST_STEP / np.abs(step).max())
        while idle < _LBFGS_PATIENCE:
            trial, slope = objective.evaluate(current.point + step, current), step @ gradient
            gain = current.value - trial.value
            idle = 0 if gain > tol else idle + 1
            yield trial, gain > 0
            if gain > 0:
                current = trial
                break
            # The lowest point of the parabola through both values, kept from collapsing.
            step = step * np.clip(slope / (2 * (slope + gain)), 0.2, 0.5)


def with_optax(
    objective: Objective, current: Evaluation, tol: float, optimizer: optax.GradientTransformation
) -> Steps:
    """Steps of any optax optimiser on the mean loss. A step whose fit fails is halved."""
    optimizer = optax.with_extra_args_support(optimizer)
    state, best, idle = optimizer.init(current.point), current.value, 0
    while idle < _OPTAX_PATIENCE:
        gradient = objective.gradient(current) / objective.count
        if not np.isfinite(gradient).all():
            return
        step, state = optimizer.update(
            gradient,
            state,
            current.point,
            value=current.value / objective.count,
            grad=gradient,
            value_fn=_traceable(objective, current),
        )
        while idle < _OPTAX_PATIENCE:
            trial = objective.evaluate(current.point + np.asarray(step), current)
            best, idle = (trial.value, 0) if trial.value < best - tol else (best, idle + 1)
            yield trial, bool(np.isfinite(trial.value))
            if np.isfinite(trial.value):
                current = trial
                break
            step = step / 2


def _traceable(objective: Objective, near: Evaluation) -> Any:
    """The mean objective as a JAX function, for an optimiser with a line search of its own."""

    def on_host(bits: Any) -> np.ndarray:
        with jax.enable_x64(True):
            found = objective.evaluate(np.asarray(bits).ravel().view(np.float64), near)
            slope = objective.gradient(found) if np.isfinite(found.value) else 0 * found.point
        return (np.append(slope, found.value) / objective.count).view(np.uint32).reshape(-1, 2)

    def both(point: jax.Array) -> tuple[jax.Array, jax.Array]:
        # A callback's thread does not inherit float64, so numbers cross as pairs of words.
        shape = jax.ShapeDtypeStruct((len(point) + 1, 2), np.uint32)
        bits = jax.pure_callback(on_host, shape, jax.lax.bitcast_convert_type(point, np.uint32))
        numbers = jax.lax.bitcast_convert_type(bits, np.float64)
        return numbers[-1], numbers[:-1]

    function = jax.custom_vjp(lambda point: both(point)[0])
    function.defvjp(both, lambda slope, cotangent: (cotangent * slope,))
    return function


@functools.cache
def _memory() -> optax.GradientTransformation:
    return optax.scale_by_lbfgs()


@jax.jit
def _initial_memory(point: Any) -> Any:
    return _memory().init(point)


@jax.jit
def _direction(gradient: Any, state: Any, point: Any) -> Any:
    return _memory().update(gradient, state, point)
