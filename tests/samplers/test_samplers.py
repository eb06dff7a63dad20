"""The grid and neural samplers against their own Jacobians, known volumes and the JAX network."""

import numpy as np
import pytest
from reference import assert_histogram_agrees

from kallen.samplers import autoregressive_network
from kallen.samplers.autoregressive import NeuralSampler
from kallen.samplers.base import Sampler, SamplingSpace
from kallen.samplers.grid import BIN_COUNT, GridSampler
from kallen.training import network_fitting


def build_random_grid(space: SamplingSpace):
    rng = np.random.default_rng(1)
    widths = np.diff(GridSampler.create_uniform(space).knots) * np.exp(
        np.cumsum(rng.normal(0, 0.15, (space.channel_count, space.axis_count, BIN_COUNT)), -1)
    )
    knots = np.pad(np.cumsum(widths, -1), ((0, 0), (0, 0), (1, 0)))
    return GridSampler(
        space,
        knots / knots[..., -1:],
        rng.uniform(1, 3, space.channel_count),
        space.option_mask * rng.uniform(1, 3, space.option_mask.shape),
    )


def build_random_network(space: SamplingSpace, tile_count=1, build_grid=build_random_grid, weight_scale=0.15):
    rng = np.random.default_rng(2)
    *hidden_layers, output_layer = autoregressive_network.initialise_layers(space, tile_count, rng)
    output_layer = autoregressive_network.NetworkLayer(
        *(rng.normal(0, weight_scale, array.shape).astype(np.float32) for array in output_layer)
    )
    return NeuralSampler(build_grid(space), [*hidden_layers, output_layer])


DISCRETE_SPACE = SamplingSpace(2, 2, ((2, 16, 1), (3, 1, 5)))
SAMPLER_FACTORIES = {
    "grid": lambda: build_random_grid(SamplingSpace(3)),
    "grid with channels": lambda: build_random_grid(SamplingSpace(2, 3)),
    "neural": lambda: build_random_network(SamplingSpace(4)),
    "neural on one axis": lambda: build_random_network(SamplingSpace(1)),
    "wide neural with channels": lambda: build_random_network(SamplingSpace(3, 3), tile_count=2),
}


@pytest.fixture(params=SAMPLER_FACTORIES)
def sampler(request):
    return SAMPLER_FACTORIES[request.param]()


def test_density_matches_sampled_density(sampler: Sampler):
    points, densities = sampler.sample(10_001, seed=1)
    assert densities.std() > 0.05 * densities.mean()
    np.testing.assert_allclose(sampler.density(points), densities, rtol=1e-5)


def test_density_equals_inverse_jacobian(sampler: Sampler):
    """The map is triangular, so its Jacobian is the product of the diagonal derivatives."""
    uniforms = np.random.default_rng(3).uniform(0.01, 0.99, (200, sampler.space.column_count))
    points, densities = sampler.transform_uniforms(uniforms)
    probabilities = getattr(sampler, "grid", sampler).channel_probabilities[sampler.space.get_channel_indices(points)]
    for axis, step in enumerate(1e-8 * np.eye(sampler.space.column_count)[: sampler.space.axis_count]):
        densities = densities * (sampler.transform_uniforms(uniforms + step)[0] - points)[:, axis] / 1e-8
    np.testing.assert_allclose(densities, probabilities, rtol=1e-4)


def test_sample_is_uniform_after_weighting(sampler: Sampler):
    points, densities = sampler.sample(400_000, seed=2)
    volumes = 1 / densities
    error = volumes.std() / np.sqrt(len(volumes))
    assert error < 0.01 and abs(volumes.mean() - sampler.space.channel_count) < 4 * error
    for column in points.T[: sampler.space.axis_count]:
        counts = np.bincount((column * 10).astype(int), volumes) / len(volumes)
        errors = np.sqrt(np.bincount((column * 10).astype(int), volumes**2)) / len(volumes)
        assert (np.abs(counts - 0.1 * sampler.space.channel_count) < 4.5 * errors).all()


def test_transform_approaches_faces_but_stays_in_open_box(sampler: Sampler):
    points, densities = sampler.transform_uniforms(
        np.outer([0, 1e-200, 2**-53, 1 - 2**-53, 1], np.ones(sampler.space.column_count))
    )
    continuous = points[:, : sampler.space.axis_count]
    assert (continuous > 0).all() and (continuous < 1).all() and (densities > 0).all()
    assert continuous[1].max() < 1e-190 and continuous[3].min() > 1 - 1e-12


def test_density_is_zero_outside_space(sampler: Sampler):
    assert not sampler.density(np.outer([-0.1, 7.5, np.nan], np.ones(sampler.space.column_count))).any()


def test_grid_samples_channels_with_their_probabilities():
    grid = build_random_grid(SamplingSpace(2, 5))
    channels = grid.sample(100_000, seed=1)[0][:, -1]
    assert_histogram_agrees(channels, np.ones(len(channels)), np.arange(0.5, 4), grid.channel_probabilities)


@pytest.mark.parametrize("build_sampler", [build_random_grid, build_random_network])
def test_discrete_axes_match_density_and_cover_every_option(build_sampler):
    sampler = build_sampler(DISCRETE_SPACE)
    points, densities = sampler.sample(500_000, seed=1)
    np.testing.assert_allclose(sampler.density(points), densities, rtol=1e-5)
    cells, cell_indices = np.unique(points[:, 2:], axis=0, return_inverse=True)
    assert len(cells) == 2 * 16 + 3 * 5
    volumes, errors = (
        np.bincount(cell_indices, 1 / densities) / len(points),
        np.sqrt(np.bincount(cell_indices, densities**-2)) / len(points),
    )
    assert errors.max() < 0.05 and (np.abs(volumes - 1) < 4.5 * errors).all()
    assert not sampler.density([[0.5, 0.5, 2, 0, 0, 0], [0.5, 0.5, 0.5, 0, 0, 0]]).any()


def test_network_density_has_lower_bound_for_large_weights():
    sampler = build_random_network(SamplingSpace(2), build_grid=GridSampler.create_uniform, weight_scale=50)
    assert sampler.density(np.random.default_rng(1).random((50_000, 2))).min() > 0.99 * 0.005**2


@pytest.mark.parametrize(
    ("space", "tile_count"), [(SamplingSpace(5), 1), (SamplingSpace(3, 4), 2), (DISCRETE_SPACE, 1)]
)
def test_network_kernel_matches_jax(space: SamplingSpace, tile_count):
    sampler = build_random_network(space, tile_count, GridSampler.create_uniform)
    points, densities = sampler.sample(500, seed=1)
    log_densities = network_fitting.compute_log_density(
        network_fitting.extract_parameters(sampler),
        sampler.grid.discrete_probabilities,
        points[:, : space.axis_count + space.discrete_axis_count].T.astype(np.float32),
        space.get_channel_indices(points),
    )
    np.testing.assert_allclose(log_densities, np.log(densities), atol=2e-4)
