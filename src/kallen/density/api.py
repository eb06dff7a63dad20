"""`fit`: argument validation and the sequence of training stages."""

import math
import os
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from kallen.density.conditional import train_conditional_density
from kallen.density.dataset import Array, TrainingContext, build_dataset
from kallen.density.model import DensityModel
from kallen.density.preprocessing import fit_preprocessor
from kallen.density.sign_classifier import divide_out_signs, train_weight_sign_classifier
from kallen.events.events import Events
from kallen.rng.counter_based import Stream
from kallen.runtime.device_selection import open_device
from kallen.training.methods import Maf, resolve_method
from kallen.utils.errors import InputError
from kallen.utils.progress import ProgressCallback, open_progress_callback
from kallen.utils.validation import validate_integer, validate_non_negative


def fit(
    x: ArrayLike,
    weights: ArrayLike | None = None,
    *,
    bounds: Sequence[Any] | None = None,
    periodic: Sequence[int] | Sequence[bool] = (),
    sampler: str | Maf = "auto",
    epochs: float | None = None,
    seed: int | None = None,
    device: str = "cpu",
    progress: ProgressCallback | bool | None = None,
) -> DensityModel:
    """Fit a density to the (n, columns) points `x`, whose `weights` may be negative.

    `bounds` has a (low, high) pair for each column. A bound may be infinite, or None for the observed extremum, which
    is the default. `periodic` lists the columns that wrap around at their bounds. `sampler="maf"` or a `kallen.Maf`
    selects the flow of arXiv 2011.13445. `epochs` sets the maximum length of training.
    """
    if isinstance(x, str | os.PathLike | Events):
        raise InputError(f"x must be an array of points, not {type(x).__name__}: for events, call kallen.fit_events")
    dataset = build_dataset(x, weights)
    column_bounds, method, rng = (
        _resolve_bounds(dataset.x, bounds),
        resolve_method(sampler),
        Stream.from_seed(seed).create_generator(),
    )
    is_periodic, epochs = _resolve_periodic(periodic, column_bounds), validate_epochs(epochs)
    if not (isinstance(method, Maf) or method == "auto"):
        raise InputError(f'sampler must be "auto", "maf" or a kallen.Maf for fit, not {sampler!r}')
    with open_progress_callback(progress) as report:
        training = TrainingContext.from_rows(dataset.groups, dataset.groups, rng, report, open_device(device))
        classifier = train_weight_sign_classifier(dataset, column_bounds, is_periodic, training)
        if classifier and not classifier.has_negative_region(dataset, training):
            classifier = None
        signs = np.where(classifier.predict_mean_sign(dataset) < 0, -1, 1) if classifier else 1
        dataset = divide_out_signs(dataset, signs)
        estimator: Any
        if isinstance(method, Maf):
            from kallen.density.maf import train_maf_density  # Imports JAX.

            settings = method if epochs is None else replace(method, n_epochs=math.ceil(epochs))
            estimator, losses = train_maf_density(dataset, column_bounds, training, settings)
        else:
            preprocessor = fit_preprocessor(dataset.x, dataset.weights, column_bounds, is_periodic)
            estimator, losses = train_conditional_density(dataset, preprocessor, training, epochs)
    return DensityModel(estimator, classifier, column_bounds, losses)


def validate_epochs(epochs: float | None) -> float | None:
    return None if epochs is None else validate_non_negative("epochs", epochs)


def _resolve_bounds(x: Array, bounds: Sequence[Any] | None) -> Array:
    """Return the user's `bounds` as a (columns, 2) array, with the extrema of `x` in place of None."""
    observed = np.stack([x.min(axis=1), x.max(axis=1)], axis=1)
    try:
        pairs = [None] * len(x) if bounds is None else bounds
        requested = np.array([(None, None) if pair is None else pair for pair in pairs], float)
    except (TypeError, ValueError):
        requested = np.empty(0)
    if requested.shape != observed.shape:
        raise InputError(f"bounds must have one (low, high) or None for each of the {len(x)} columns, not {bounds!r}")
    resolved = np.where(np.isnan(requested), observed, requested)
    # Rounding to float32 can move a value beyond a bound such as π.
    tolerance = 2e-7 * np.abs(observed).max(axis=1, keepdims=True)
    for column in np.flatnonzero(((resolved - observed) * [1, -1] > tolerance).any(axis=1)):
        raise InputError(
            f"column {column} ranges from {observed[column, 0]:g} to {observed[column, 1]:g}, outside its bounds "
            f"{tuple(resolved[column].tolist())}: widen the bounds, or remove those points"
        )
    return np.stack([np.minimum(resolved, observed)[:, 0], np.maximum(resolved, observed)[:, 1]], axis=1)


def _resolve_periodic(periodic: Any, bounds: Array) -> list[bool]:
    """Convert the user's `periodic`, which holds column indices or flags, to one flag for each column."""
    requested, column_count = np.atleast_1d([] if periodic is None or periodic is False else periodic), len(bounds)
    is_mask = requested.dtype == bool
    if is_mask and len(requested) not in (1 if np.ndim(periodic) == 0 else column_count, column_count):
        raise InputError(
            f"periodic must list column indices, or a flag for each of the {column_count} columns, not {periodic!r}"
        )
    indices = np.flatnonzero(np.broadcast_to(requested, column_count)) if is_mask else requested
    columns = {
        validate_integer("a periodic column", index, -column_count, column_count - 1) % column_count
        for index in indices.tolist()
    }
    for column in columns:
        if not np.isfinite(bounds[column]).all():
            raise InputError(
                f"periodic column {column} has the bounds {tuple(bounds[column].tolist())}: give finite bounds, one "
                "period apart"
            )
    return [column in columns for column in range(column_count)]
