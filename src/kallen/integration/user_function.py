"""Calling a user's function and validating its result."""

import copy
import sys
import threading
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial

import numpy as np
from numpy.typing import ArrayLike

from kallen.integration.domain import Domain
from kallen.montecarlo.sampling import IntegrandValues
from kallen.runtime.dask_executor import DaskExecutor
from kallen.runtime.device import CPU, Device, copy_to_device_of, get_array_namespace, get_device, to_host
from kallen.samplers.base import Array
from kallen.utils.errors import InputError

BatchedFunction = Callable[[Array], ArrayLike]
_BATCHING_HINT = (
    "f gets all n points at once, as x of the shape (n, axes), so x[:, 0] is the first coordinate. "
    "To batch a function g of one point, pass lambda x: np.array([g(point) for point in x])"
)


class CallCounter:
    """A thread-safe count of the points at which f was evaluated."""

    def __init__(self) -> None:
        self.call_count, self._lock = 0, threading.Lock()

    def add_calls(self, count: int) -> None:
        with self._lock:
            self.call_count += count


def _call_function(f: BatchedFunction, is_first_call: bool, x: Array) -> Array:
    """Return f(x) as a real array of the shape (n,) or (n, outputs), or raise `InputError`."""
    jax = sys.modules.get("jax")
    try:
        with jax.enable_x64(True) if jax else nullcontext():
            result = f(x)
    except (TypeError, ValueError, IndexError) as error:
        if is_first_call:
            error.add_note(_BATCHING_HINT)
        raise
    if isinstance(result, np.ma.MaskedArray) and np.ma.is_masked(result):
        raise InputError("f returned masked values: replace them by numbers, for example with .filled(0)")
    values = get_device(x).upload(result)
    if values.dtype.kind == "c":
        raise InputError("f must be real. For a complex z, return np.stack([z.real, z.imag], axis=1)")
    if values.dtype.kind not in "biuf":
        raise InputError(f"f must return an array of numbers, not {result!r:.200}. {_BATCHING_HINT}")
    if values.shape[:1] != (len(x),) or values.ndim > 2 or not values.size:
        raise InputError(
            f"f must return the shape ({len(x)},) or ({len(x)}, outputs) for x of the shape {x.shape}, "
            f"not {values.shape}. {_BATCHING_HINT}"
        )
    return values


class FunctionIntegrand:
    """The function `f` on `domain`, as an integrand on the domain's sampling space."""

    def __init__(
        self, f: BatchedFunction, domain: Domain, cost: float, cluster: DaskExecutor | None = None, device: Device = CPU
    ) -> None:
        if not callable(f):
            raise InputError(f"f must be a function, not {f!r:.200}")
        self.f, self.domain, self.space, self.cost = f, domain, domain.space, cost
        self.output_shapes: set[tuple[int, ...]] = set()
        """The shapes that f has returned for one point. Copies of this integrand share the set."""
        self.call_counter, self._cluster, self._device = CallCounter(), cluster, device
        if cluster:
            cluster.share_objects([f])
        self._output_scales: Array | None = None

    def __call__(self, points: Array) -> IntegrandValues:
        x, densities = self.domain.map_points(points)
        values = self.evaluate_unchecked(x)
        if not np.isfinite(values).all():
            row = int(np.argmin(np.isfinite(values).all(axis=0)))
            # The point is mapped again, because f may have modified its argument.
            point = self.domain.map_points(points[row : row + 1])[0][0]
            raise InputError(
                f"f is {values[:, row].squeeze().tolist()} at x = {point.tolist()}. It must be finite within the "
                "bounds: return 0 there, or narrow the bounds"
            )
        with np.errstate(over="ignore"):
            values = values / (densities if densities.all() else np.where(values != 0, densities, 1))
        return IntegrandValues(values, self.compute_magnitudes(values), get_array_namespace(points).ones(len(points)))

    def evaluate_unchecked(self, x: Array) -> Array:
        """Return f at the user's coordinates `x`, with the shape (outputs, n). The values may be infinite or NaN."""
        self.call_counter.add_calls(len(x))
        task = partial(_call_function, self.f, not self.output_shapes)
        if self._cluster:
            results = list(self._cluster.map(task, np.array_split(x, min(2 * self._cluster.thread_count, len(x)))))
        else:
            results = [task(self._device.upload(x))]
        self.output_shapes.update(result.shape[1:] for result in results)
        if len(self.output_shapes) > 1:
            raise InputError(f"f must always return as many outputs, but gave the shapes {sorted(self.output_shapes)}")
        values = np.concatenate(results) if len(results) > 1 else results[0]
        values = get_array_namespace(values).ascontiguousarray(values.reshape(len(x), -1).T, np.float64)
        return to_host(values) if get_device(x) is CPU else values

    def evaluate_finite(self, points: Array) -> Array:
        """Return the integrand at `points` with the shape (outputs, n), and 0 where it is not finite."""
        with np.errstate(all="ignore"):
            x, densities = self.domain.map_points(points)
            values = self.evaluate_unchecked(x) / densities
        return np.where(np.isfinite(values), values, 0)

    def compute_magnitudes(self, values: Array) -> Array:
        """Reduce (outputs, n) `values` to Σ |value| / scale, or to the largest |value| if no scales are set."""
        if self._output_scales is None:
            return np.abs(values).max(axis=0) if len(values) > 1 else np.abs(values[0])
        with np.errstate(over="ignore"):
            return np.minimum(
                (np.abs(values) / copy_to_device_of(values, self._output_scales)[:, None]).sum(axis=0), 1e200
            )

    def replace_output_scales(self, scales: Array) -> "FunctionIntegrand":
        integrand = copy.copy(self)
        integrand._output_scales = scales
        return integrand

    def replace_domain(self, domain: Domain) -> "FunctionIntegrand":
        integrand = copy.copy(self)
        integrand.domain = domain
        return integrand
