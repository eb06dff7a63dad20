import numpy as np
import pytest
from reference import SHARED
from scipy import stats

import kallen
from benchmarks.paper import tops
from kallen.density import special_functions as special
from kallen.density.conditional import ConditionalDensity
from kallen.density.gaussian_mixture import OUTPUT_COUNT, GaussianMixture
from kallen.density.marginals import fit_marginal
from kallen.density.networks import evaluate_networks, initialise_parameters
from kallen.density.preprocessing import ColumnPreprocessor, RidgeColumn, fit_preprocessor
from kallen.jit.control_flow import iterate_blocks
from kallen.jit.kernel import lane_kernel
from kallen.jit.signatures import FloatArray2D
from kallen.phasespace import paper

RNG = np.random.default_rng(1)
SCALES, OFFSETS = np.array([1e-9, 1e12, 1.0]), np.array([0, -3e12, 1e6])
TRUE_DENSITY = stats.multivariate_normal(cov=[[1, 0.8, -0.3], [0.8, 1, 0], [-0.3, 0, 1]])
SMALL_MAF = {"n_flow_layers": 2, "n_made_units": 16, "n_epochs": 25, "batch_size": 128, "adam_lr": 5e-3}


@pytest.fixture(scope="module")
def model():
    """A model fitted to importance-weighted points whose columns have very different scales."""
    proposal = stats.multivariate_normal(cov=1.5 * TRUE_DENSITY.cov + 0.2 * np.eye(3))
    x = proposal.rvs(30_000, 1)
    return kallen.fit(x * SCALES + OFFSETS, 1e-200 * TRUE_DENSITY.pdf(x) / proposal.pdf(x), seed=1, epochs=10)


def test_fit_learns_weighted_density_on_any_scale(model):
    x = TRUE_DENSITY.rvs(20_000, 2)
    densities = model.density(x * SCALES + OFFSETS) * SCALES.prod()
    assert -0.003 < np.mean(TRUE_DENSITY.logpdf(x) - np.log(densities)) < 0.015  # Without the weights it would be 0.2.
    assert (model.sign(x) == 1).all() and model.losses.min() < model.losses[0] - 0.5


def test_model_samples_follow_density_within_observed_range(model):
    x, densities = model.sample(50_000, seed=1)
    np.testing.assert_allclose(model.density(x), densities, rtol=1e-4)
    ratios = TRUE_DENSITY.pdf((x - OFFSETS) / SCALES) / SCALES.prod() / densities
    assert abs(ratios.mean() - 1) < 4 * (error := stats.sem(ratios)) and error < 1e-3
    assert ((x >= model.bounds[:, 0]) & (x <= model.bounds[:, 1])).all()
    assert model.density([[1, 0, 1e6], [np.nan, 0, 1e6]]).tolist() == [0, 0] and model.sample(0)[0].shape == (0, 3)


@pytest.mark.parametrize(("unit_count", "depth"), [(32, 2), (48, 1)])
def test_sampling_kernel_matches_numpy_for_every_column_kind(unit_count, depth):
    rng = np.random.default_rng(1)
    a, phi, noise = rng.normal(size=3000), rng.uniform(0, 6, 3000), rng.normal(0, 0.1, 3000)
    x = np.array([a, 0 * a, phi, (phi + noise) % 6, np.maximum(noise, 0), a + noise, phi**2])
    bounds = np.array([(-np.inf, np.inf), (0, 0), (0, 6), (0, 6), (0, np.inf), (-9, 9), (0, 36)])
    preprocessor = fit_preprocessor(x, np.ones(3000), bounds, [False, False, True, True, False, False, False])
    assert (
        preprocessor.periodic_columns[3].sign
        and preprocessor.ridge_columns[5]
        and (dependent_indices := [0, 1, 2, 3, 4])
    )
    input_mask = np.arange(20) < 2 + 3 * np.array(dependent_indices)[:, None]
    parameters = initialise_parameters(
        input_mask * (rng.random(input_mask.shape) < 0.8), unit_count, depth, OUTPUT_COUNT, rng
    )
    parameters[-2] += rng.normal(0, 0.02, parameters[-2].shape)
    uniforms, context = rng.random((7, 1001)), rng.normal(size=(2, 1001)).astype(np.float32)
    for absent_column in (1, 2):
        sampled = ConditionalDensity(preprocessor, dependent_indices, parameters).sample_in_place(
            uniforms.copy(), context, np.arange(7) != absent_column
        )
        lower_cdf, upper_cdf, features, _ = preprocessor.encode_points(sampled)
        outputs = evaluate_networks(parameters, np.concatenate([context, features]), np).swapaxes(0, 1)
        cdf = uniforms[preprocessor.varying_columns]
        cdf[dependent_indices] = stats.norm.cdf(
            GaussianMixture(outputs.astype(float), np).sample_score(cdf[dependent_indices])
        )
        assert np.isnan(sampled).all(axis=1).tolist() == [k == absent_column for k in range(7)]
        assert np.nanquantile(np.maximum(lower_cdf - cdf, cdf - upper_cdf), 0.999) < 1e-5
    with pytest.raises(ValueError, match="expected an earlier column"):
        ConditionalDensity(
            ColumnPreprocessor(preprocessor.marginals[:1], [None], [RidgeColumn(7, 1, preprocessor.marginals[0])]),
            [],
            [],
        )


@lane_kernel()
def _evaluate_special_functions(x: FloatArray2D) -> None:
    for rows in iterate_blocks(0, x.shape[1]):
        for k, function in enumerate([special.ndtr, special.ndtri, special.tanh, special.arcsinh]):
            x[k, rows] = function(x[k, rows])


def test_special_functions_match_scipy_in_tails():
    z = np.linspace(-8, 8, 1001)
    _evaluate_special_functions(actual := np.array([4 * z, cdf := stats.norm.cdf(z), 2 * z, 4 * z]))
    np.testing.assert_allclose(actual[0], stats.norm.cdf(4 * z), rtol=2e-12)
    np.testing.assert_allclose(actual[[1, 3]], [stats.norm.ppf(cdf), np.arcsinh(4 * z)], rtol=0, atol=1e-12)
    np.testing.assert_allclose(actual[2], np.tanh(2 * z), atol=5e-7)


def test_saved_model_gives_same_samples(model, tmp_path):
    model.save(tmp_path / "model.kallen")
    np.testing.assert_array_equal(kallen.load(tmp_path / "model.kallen").sample(100, 1)[0], model.sample(100, 1)[0])


@pytest.mark.parametrize(
    "truth",
    [
        stats.norm(),
        stats.cauchy(),
        stats.beta(0.2, 0.5),
        stats.loguniform(1e-12, 1e12),
        stats.expon(),
        stats.dgamma(30),
    ],
    ids=lambda distribution: distribution.dist.name,
)
@pytest.mark.parametrize("bounded", [False, True])
def test_marginal_matches_true_distribution_within_statistical_error(truth, bounded):
    x = truth.rvs(20_000, 1)
    marginal = fit_marginal(x, np.ones(len(x)), *(truth.support() if bounded else (x.min(), x.max())))
    cdf = np.linspace(1e-7, 1 - 1e-7, 20_001)
    values = marginal.compute_quantiles(cdf)
    assert abs(truth.cdf(values) - cdf).max() < 2 / np.sqrt(len(x)) and len(marginal.edges) < 200
    actual = marginal.evaluate_cdf(values)
    np.testing.assert_allclose(actual.lower[5:-50], cdf[5:-50], atol=1e-5)
    assert np.median(abs(actual.density * np.gradient(values, cdf) - 1)) < 1e-4


def test_fit_preserves_labels_constants_atoms_copies_and_angles():
    label, phi = RNG.choice([-11, 13, 22], 20_000, p=[0.2, 0.3, 0.5]), RNG.uniform(-np.pi, np.pi, 20_000)
    pt, opposite = (
        RNG.exponential(size=20_000) * (label != 22),
        (phi + RNG.vonmises(np.pi, 400, 20_000) + np.pi) % (2 * np.pi),
    )
    x = np.column_stack([label, np.full(20_000, 0.1), pt, phi, opposite - np.pi, 2 * pt])
    bounds = [None, None, (0, np.inf), (-np.pi, np.pi), (-np.pi, np.pi), (0, None)]
    y, densities = kallen.fit(x, bounds=bounds, periodic=[3, 4], seed=1).sample(20_000, seed=1)
    assert set(y[:, 0]) == {-11, 13, 22} and abs(np.mean(y[:, 0] == 13) - 0.3) < 0.02 and (y[:, 1] == 0.1).all()
    assert np.mean((y[:, 2] == 0) == (y[:, 0] == 22)) > 0.985 and np.median(abs(y[:, 5] - 2 * y[:, 2])) < 0.02
    assert stats.circstd(y[:, 4] - y[:, 3]) == pytest.approx(0.05, rel=0.25) and (densities > 0).all()


@pytest.mark.parametrize("x", [np.r_[[11, 13, 22, 211] * 240, 300:325], stats.geom(0.01).rvs(4000, 1), [0.5, 1.5] * 9])
def test_fit_reproduces_discrete_values(x):
    sampled = kallen.fit(x, seed=1).sample(20_000, seed=1)[0]
    assert set(sampled.ravel()) <= set(x) and stats.ks_2samp(sampled.ravel(), x, method="asymp").statistic < 0.015


def sample_signed_points(count, depth):
    """Sample a unit normal minus `depth` times a narrow one, plus 30% of cancelling points of each sign."""
    components = [(1.0, 1, 1), (0.3, depth, -1), (1.0, 0.3, 1), (1.0, 0.3, -1)]
    x = [RNG.normal(0, width, (int(count * fraction), 2)) for width, fraction, _ in components]
    return np.concatenate(x), np.concatenate(
        [np.full(len(points), sign) for points, (_, _, sign) in zip(x, components)]
    )


@pytest.mark.parametrize("depth", [0.07, 0.3])
def test_fit_reproduces_signed_distribution_with_signs_only_in_negative_region(depth):
    model = kallen.fit(*sample_signed_points(25_000, depth), seed=1, epochs=15)
    x = model.sample(200_000, seed=1)[0]
    signs, radii = model.sign(x), np.array([0.2, 0.4, 0.7, 1, 1.5, 2.5])
    enclosed_fractions = [signs[np.hypot(*x.T) < radius].sum() / signs.sum() for radius in radii]
    truth = (stats.rayleigh.cdf(radii) - depth * stats.rayleigh.cdf(radii / 0.3)) / (1 - depth)
    np.testing.assert_allclose(
        enclosed_fractions, truth, atol=0.03
    )  # About four errors of the data. Without signs it is 0.3.
    assert model.sign([[0, 0], [1, 0], [0, -2]]).tolist() == [-1 if depth > 0.09 else 1, 1, 1]
    assert (signs == 1).all() == (depth < 0.09)


@pytest.mark.parametrize("sampler", ["auto", kallen.Maf(**SMALL_MAF | {"n_epochs": 1500})], ids=["auto", "maf"])
def test_fit_does_not_diverge_on_few_signed_points(sampler):
    x, signs = RNG.normal(size=(600, 2)), RNG.choice([1, -1], 600, p=[0.7, 0.3])
    model = kallen.fit(x, signs, sampler=sampler, epochs=1500, seed=1)
    test_points = np.random.default_rng(2).normal(size=(5000, 2)).clip(x.min(axis=0), x.max(axis=0))
    assert np.mean(stats.norm.logpdf(test_points).sum(axis=1) - np.log(model.density(test_points))) < 0.6


@pytest.mark.parametrize("inverse", [False, True])
def test_maf_fit_learns_correlated_gaussian(inverse, tmp_path):
    truth = stats.multivariate_normal([500, -20], [[100, 24], [24, 9]])
    kallen.fit(truth.rvs(5000, 1), sampler=kallen.Maf(**SMALL_MAF, inverse=inverse), seed=1).save(tmp_path / "maf")
    x, densities = (model := kallen.load(tmp_path / "maf")).sample(20_000, seed=1)
    assert abs(np.mean(np.log(densities) - truth.logpdf(x))) < 0.2  # Independent columns would have 1.3.
    np.testing.assert_allclose(model.density(x), densities, rtol=1e-3)


@pytest.mark.parametrize(
    ("x", "options", "message"),
    [
        (np.zeros((20, 2, 2)), {}, r"shape \(n, columns\)"),
        (np.zeros((20, 1000)), {}, "1 to 256 columns"),
        ([["a"]] * 20, {}, "arrays of numbers"),
        (np.r_[np.ones(19), np.nan], {}, "point 19 is not finite"),
        (np.arange(20), {"weights": np.ones(19)}, r"shape \(20,\)"),
        (np.arange(20), {"weights": np.zeros(20)}, "must have a weight"),
        (np.arange(20), {"bounds": [(0, 5)]}, "column 0 ranges from 0 to 19"),
        (np.arange(20), {"bounds": [(0, 20)] * 2}, "each of the 1 columns"),
        (np.arange(20), {"periodic": [3]}, "periodic column must be"),
        (np.arange(20), {"periodic": [0], "bounds": [(0, np.inf)]}, "finite bounds"),
        (np.arange(20), {"sampler": "vegas"}, '"auto", "maf"'),
        (np.zeros(20), {"sampler": "maf"}, "finite range for column 0"),
        (np.zeros(200), {"weights": [1, -1] * 100}, "cancel"),
        ("events.lhe", {}, "fit_events"),
    ],
)
def test_fit_rejects_invalid_arguments(x, options, message):
    with pytest.raises(kallen.InputError, match=message):
        kallen.fit(x, seed=1, **options)


@pytest.mark.skipif(not SHARED.exists(), reason="needs the showered MC@NLO events")
@pytest.mark.slow
def test_fit_of_showered_top_pairs_matches_only_with_signed_weights():
    file = np.load(SHARED / "reference/events/ttbar_nlo_showered.npz")
    x, w = (
        paper.top_pair_points(np.stack([file["top"], file["antitop"]], 1), tops.ENERGY),
        file["weight"].astype(float),
    )
    test_set, training_set = (
        (tops.compute_observables(x[rows]), w[rows]) for rows in (slice(40_000), slice(40_000, None))
    )
    sampled = (
        tops.compute_observables(kallen.fit(x[40_000:], w[40_000:], seed=1, epochs=12).sample(200_000, seed=1)[0]),
        None,
    )
    assert (
        max(tops.compute_reduced_chi2(name, sampled, test_set, training_set) for name in tops.RANGES) < 2.2
    )  # p = 2e-4 for each.
    assert tops.compute_reduced_chi2("pT(tt̄)", (training_set[0], abs(training_set[1])), test_set, training_set) > 10


def test_saved_maf_model_keeps_negative_region(tmp_path):
    model = kallen.fit(*sample_signed_points(3000, 0.5), sampler=kallen.Maf(**SMALL_MAF), epochs=1, seed=1)
    model.save(tmp_path / "model.kallen")
    assert kallen.load(tmp_path / "model.kallen").sign([[0, 0], [0, -2]]).tolist() == [-1, 1]
