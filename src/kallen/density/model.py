"""The result of `fit`: a density with the interface of a sampler."""

from typing import Protocol, Self

import numpy as np
from numpy.typing import ArrayLike

from kallen.density.conditional import ConditionalDensity
from kallen.density.dataset import Array, Dataset, iterate_row_blocks
from kallen.density.sign_classifier import SignClassifier
from kallen.runtime import cost_model
from kallen.runtime.device import copy_to_device_of, get_device, to_host
from kallen.samplers.base import Sampler, SamplingSpace, validate_points
from kallen.serialization.registry import register_type
from kallen.serialization.state import State, StateReader, require, require_range


class DensityEstimator(Protocol):
    """A density of (columns, n) points."""

    def transform_uniforms(self, uniforms: Array) -> tuple[Array, Array]:
        """Return the points for `uniforms`, and their densities."""

    def evaluate_density(self, x: Array) -> Array:
        """Return the densities of the points `x`."""


@register_type("density_model")
class DensityModel(Sampler):
    """A fitted density. Where the signed data density is negative, it models the magnitude and `sign` returns −1.

    `losses` is the history of the validation loss during training.
    """

    name, cost = "fit", cost_model.FITTED_MODEL_POINT

    def __init__(
        self, estimator: DensityEstimator, sign_classifier: SignClassifier | None, bounds: Array, losses: Array
    ) -> None:
        self.estimator, self.sign_classifier, self.bounds, self.losses = estimator, sign_classifier, bounds, losses
        self.space = SamplingSpace(len(bounds))

    def __repr__(self) -> str:
        return f"<model of {self.space.axis_count} columns{', with a negative region' * bool(self.sign_classifier)}>"

    def transform_uniforms(self, uniforms: Array) -> tuple[Array, Array]:
        uniforms = validate_points(uniforms, self.uniform_count, "uniforms")
        blocks = iterate_row_blocks(len(uniforms), get_device(uniforms))
        x, densities = zip(*(self.estimator.transform_uniforms(uniforms[rows].T) for rows in blocks))
        return np.hstack(x).T.clip(*copy_to_device_of(uniforms, self.bounds).T).copy(), np.concatenate(densities)

    def density(self, points: ArrayLike) -> Array:
        """Return the density, which is zero outside `bounds`. A discrete value contributes its probability."""
        x = validate_points(to_host(points), self.space.axis_count)
        is_inside = (np.isfinite(x) & (x >= self.bounds[:, 0]) & (x <= self.bounds[:, 1])).all(axis=1)
        densities = np.zeros(len(x))
        densities[is_inside] = self.evaluate_density_in_place(x[is_inside])
        return densities

    def evaluate_density_in_place(self, points: Array) -> Array:
        blocks = iterate_row_blocks(len(points))
        return np.concatenate([self.estimator.evaluate_density(points[rows].T) for rows in blocks])

    def sign(self, points: ArrayLike) -> Array:
        """Return −1 where the data are significantly negative and +1 elsewhere: the weight of a sampled point."""
        x = validate_points(to_host(points), self.space.axis_count)
        if not self.sign_classifier:
            return np.ones(len(x))
        mean_signs = self.sign_classifier.predict_mean_sign(Dataset(x.T, np.empty(0), np.empty(0, np.int64)))
        return np.where(mean_signs < 0, -1.0, 1.0)

    def to_state(self) -> State:
        return {
            "density": self.estimator,
            "sign_classifier": self.sign_classifier,
            "bounds": self.bounds,
            "validation_losses": self.losses,
        }

    @classmethod
    def from_state(cls, state: StateReader) -> Self:
        estimator = state.read_object("density", object)
        sign_classifier = state.read_object("sign_classifier", SignClassifier | None)
        bounds = state.read_array("bounds", np.float64, (None, 2))
        require_range("bounds[:, 0]", bounds[:, 0], -np.inf, bounds[:, 1])
        model = cls(estimator, sign_classifier, bounds, state.read_array("validation_losses", np.floating))
        if isinstance(estimator, ConditionalDensity):
            # A trial sample checks that the parts are consistent, because NumPy checks shapes and indices.
            points, densities = model.sample(16, seed=0)
            require(np.isfinite([*points.T, densities]).all(), "density gives samples that are not finite")
        else:
            from kallen.density.maf import MafDensity  # Imports JAX.

            flow_bounds = state.read_object("density", MafDensity).bounds
            require(np.array_equal(bounds, flow_bounds), "bounds differs from the bounds of density")
        model.sign(np.zeros((1, len(bounds))))  # Raises if the classifier has other columns.
        return model
