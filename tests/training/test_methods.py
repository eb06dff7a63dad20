"""The samplers that a user can select, as trained by `integrate`."""

import functools
import json
import pickle

import numpy as np
import pytest
from reference import ROOT, assert_histogram_agrees
from toy_problems import MAPS, SIDE_LENGTHS, build_breit_wigner_map

import kallen
from benchmarks.functions import ANNULUS, build_camel_case
from kallen.integration import exploration
from kallen.samplers.splines import SPLINES
from kallen.training.losses import DIVERGENCES

CAMEL = build_camel_case(3)
BOUNDS = [(0, 1), (0, 2), range(20), (0, 1)]
EXPECTED_INTEGRAL = 2 * 210 * CAMEL.exact_integral


def f(x):
    return CAMEL.f(x[:, [0, 1, 3]] / [1, 2, 1]) * (1 + x[:, 2])


SMALL_FLOW_SETTINGS = {"depth": 2, "units": 16, "bins": 8}
METHODS = {
    "grid": "grid",
    "neural": "neural",
    "vegas": "vegas",
    "foam": "foam",
    "linear": kallen.Coupling(spline="linear", divergence="kl", **SMALL_FLOW_SETTINGS),
    "quadratic": kallen.Coupling(spline="quadratic", divergence="chi2", **SMALL_FLOW_SETTINGS),
    "coupling": "coupling",
    "maf": kallen.Maf(n_flow_layers=2, n_made_layers=2, n_made_units=21, adam_lr=5e-3),
    "iaf": kallen.Maf(n_flow_layers=2, n_made_units=20, adam_lr=5e-3, inverse=True),
    "multichannel": kallen.Multichannel(MAPS, flow="neural"),
}


@functools.cache
def compute_integral(name):
    return kallen.integrate(f, BOUNDS, sampler=METHODS[name], seed=1)


@pytest.fixture(params=METHODS)
def result(request):
    return compute_integral(request.param)


def test_trained_sampler_gives_correct_integral_with_lower_variance(result):
    assert (
        result.converged
        and result.reliable
        and abs(result.value - EXPECTED_INTEGRAL) < 4 * result.error < 4.1e-3 * EXPECTED_INTEGRAL
    )
    x, densities = result.sampler.sample(50_000, seed=1)
    assert (f(x) / densities).std() < 1.4 * EXPECTED_INTEGRAL  # Uniform points have 2.1.


def test_sampled_points_follow_density(result):
    x, densities = result.sampler.sample(200_000, seed=2)
    np.testing.assert_allclose(result.sampler.density(x), densities, rtol=1e-4)
    core = (abs(x[:, [0, 1, 3]] / SIDE_LENGTHS - 0.5) < 0.25).all(axis=1)
    for inside, volume in [(core, 5), (core & (x[:, 0] < 0.35), 1), (core & (x[:, 2] == 7), 0.25)]:
        volumes = inside / densities
        assert abs(volumes.mean() - volume) < 4 * volumes.std() / np.sqrt(len(x)) < 0.15 * volume
    outside = [[-0.1, 1, 0, 0.5], [0.5, 1, 20, 0.5], [0.5, 1, 0.5, 0.5], [np.nan, 1, 0, 0.5], [0.5, np.inf, 0, 0.5]]
    assert not result.sampler.density(outside).any()
    assert (result.sampler.density([[0, 0, 0, 0], [1, 2, 19, 1]]) > 0).all()


def test_saved_sampler_is_identical_and_initialises_similar_integral(result, tmp_path):
    result.sampler.save(tmp_path / "s.kallen")
    loaded = kallen.load(tmp_path / "s.kallen", maps=MAPS * (result.sampler.name == "multichannel"))
    np.testing.assert_array_equal(loaded.sample(100, seed=3)[0], result.sampler.sample(100, seed=3)[0])
    similar = kallen.integrate(lambda x: f(x) * (1 + x[:, 0]), BOUNDS, sampler=loaded, rtol=3e-3, seed=2)
    assert (
        similar.sampler.name == loaded.name
        and abs(similar.value - 1.5 * EXPECTED_INTEGRAL) < 4 * similar.error < 0.02 * EXPECTED_INTEGRAL
    )


def test_pretrained_sampler_saves_calls():
    case = build_camel_case(8)
    cold = kallen.integrate(case.f, case.bounds, sampler="neural", seed=1)
    warm = kallen.integrate(lambda x: case.f(x) * (1 + x[:, 0]), case.bounds, sampler=cold.sampler, seed=2)
    assert warm.calls - exploration._SCAN_POINTS < (cold.calls - exploration._SCAN_POINTS) / 4
    assert abs(warm.value - 1.5 * case.exact_integral) < 4 * warm.error < 6e-3
    with pytest.raises(kallen.InputError, match="other axes"):
        kallen.integrate(CAMEL.f, CAMEL.bounds, sampler=cold.sampler)


@pytest.mark.parametrize(
    "path", sorted((ROOT / "tests" / "data" / "format-1").glob("*.kallen")), ids=lambda path: path.stem
)
def test_load_opens_format_1_files(path):
    """Each was saved with the densities at three points."""
    expected = json.loads((path.parent / "densities.json").read_text())
    loaded = kallen.load(path, maps=MAPS * (path.stem == "multichannel"))
    np.testing.assert_allclose(loaded.density(expected["points"]), expected[path.stem], rtol=1e-4)


def test_load_rejects_invalid_files(tmp_path):
    compute_integral("grid").sampler.save(intact_path := tmp_path / "intact_path")
    compute_integral("multichannel").sampler.save(tmp_path / "mixture")
    (tmp_path / "cut").write_bytes(intact_path.read_bytes()[:-100])
    (tmp_path / "pickle").write_bytes(pickle.dumps([1]))

    def write_modified_copy(name, old, new):
        arrays = dict(np.load(intact_path))
        arrays["description"] = np.frombuffer(arrays["description"].tobytes().replace(old, new), np.uint8)
        np.savez(tmp_path / name, **arrays)

    write_modified_copy("newer.npz", b'"format": 3', b'"format": 4')
    write_modified_copy("shape.npz", b'"axis_count": 3', b'"axis_count": 30')
    write_modified_copy("class.npz", b'"grid_sampler"', b'"stream"')
    messages = {"newer.npz": "upgrade", "missing": "No such file", "mixture": "maps="}
    for name in [*messages, "cut", "pickle", "shape.npz", "class.npz"]:
        with pytest.raises(kallen.InputError, match=messages.get(name, "damaged")):
            kallen.load(tmp_path / name)


def test_unweighted_points_follow_integrand():
    def evaluate_signed(x):
        return 1e-200 * (x[:, 0] - 0.2) * np.exp(-x[:, 1])

    sampler = kallen.integrate(evaluate_signed, [(0, 1), (0, np.inf)], seed=1).sampler
    x, weights = sampler.unweighted(evaluate_signed, 40_000, seed=1)
    assert len(x) == 40_000 and np.array_equal(weights > 0, x[:, 0] > 0.2)
    assert (
        abs(weights).mean() == pytest.approx(0.34e-200, rel=0.02) and np.mean(abs(weights) == abs(weights).min()) > 0.95
    )
    assert_histogram_agrees(x[:, 0], abs(weights) * 1e200, [0.2, 0.6], [0.02, 0.08, 0.24])
    assert_histogram_agrees(x[:, 1], abs(weights) * 1e200, [1, 3], -np.diff(np.exp([0, -1, -3, -np.inf])))


def test_vegas_stratification_lowers_variance():
    """The map cannot follow a diagonal, so only the strata can gather points on it."""

    def evaluate_ridge(x):
        return np.exp(-(((x[:, 0] - x[:, 1]) / 0.02) ** 2))

    samplers = [
        kallen.integrate(evaluate_ridge, [(0, 1)] * 2, sampler=kallen.Vegas(beta=beta), seed=1).sampler
        for beta in (0, 1)
    ]
    plain, stratified = (
        (evaluate_ridge(x) / densities).std() for x, densities in (sampler.sample(10**5, 1) for sampler in samplers)
    )
    assert stratified < 0.6 * plain


@pytest.mark.parametrize("kind", ["density", "points"])
def test_vegas_prior_locates_otherwise_missed_peak(kind):
    def evaluate_peak(x):
        return (np.maximum(1 - ((x - 5.3) / 2e-3) ** 2, 0) * 375).prod(axis=1)

    prior_map = build_breit_wigner_map(5.3, 3e-3, 10)
    prior = prior_map.density if kind == "density" else prior_map.forward(np.random.default_rng(1).random((10_000, 4)))
    options = {"bounds": [(0, 10)] * 4, "max_calls": 2e6, "seed": 1}
    result = kallen.integrate(evaluate_peak, sampler=kallen.Vegas(prior=prior), **options)
    assert result.converged and abs(result.value - 1) < 4 * result.error
    assert kallen.integrate(evaluate_peak, sampler="vegas", **options).value == 0


def test_multichannel_learns_channel_weights():
    maps = [
        build_breit_wigner_map(0.2, 1e-8),
        build_breit_wigner_map(0.7, 1e-3),
        build_breit_wigner_map(0.1, 1e-3, upper_bounds=0.4),
    ]
    result = kallen.integrate(
        lambda x: 6 * maps[0].density(x) + 3 * maps[1].density(x) + 1,
        [(0, 1)] * 5,
        sampler=kallen.Multichannel(maps),
        rtol=1e-5,
        seed=1,
    )
    assert abs(result.value - 10) < 4 * result.error <= 4.1e-4
    probabilities = result.sampler.inner.channel_probabilities
    np.testing.assert_allclose(probabilities[:3] / probabilities[:3].sum(), [0.1, 0.6, 0.3], atol=0.02)
    # The last map is not in the integrand. It has few effective points, so its probability decreases slowly.
    assert probabilities[3] < 0.15


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"density": lambda x: np.ones(len(x))}, "density must be"),
        ({"inverse": lambda x: x}, "does not undo"),
        ({"forward": lambda u: 2 * u}, "outside the bounds"),
        ({"density": lambda x: x}, "must return the shape"),
    ],
)
def test_multichannel_rejects_inconsistent_map(change, message):
    with pytest.raises(kallen.InputError, match=message):
        kallen.integrate(
            CAMEL.f, CAMEL.bounds, sampler=kallen.Multichannel([build_breit_wigner_map(0.3, 0.1)._replace(**change)])
        )


@pytest.mark.parametrize("name", DIVERGENCES)
def test_divergence_is_minimal_for_equal_densities(name):
    p, q = np.log([0.5, 1.2, 1.3]), np.log(np.random.default_rng(1).dirichlet([1, 1, 1], 100) * 3)
    assert abs(DIVERGENCES[name](p, p, np)).max() < 1e-15 < DIVERGENCES[name](p, q, np).mean(axis=1).min()


@pytest.mark.parametrize("name", SPLINES)
@pytest.mark.parametrize("size", [1, 1e4, 1e30])
def test_spline_is_finite_at_knots_faces_and_extreme_outputs(name, size):
    import jax

    spline, rng = SPLINES[name], np.random.default_rng(1)
    x = np.concatenate([np.linspace(0, 1, 9), [1e-30, 1 - 1e-7], rng.random(300)]).astype(np.float32)
    outputs = (size * rng.normal(size=(spline.count_parameters(8), len(x))) * (rng.random(len(x)) < 0.7)).astype(
        np.float32
    )
    gradient = jax.grad(lambda values: jax.numpy.log(spline.transform(values, x, False)[1]).sum())(outputs)
    assert np.isfinite(gradient).all()
    with jax.enable_x64(True):
        outputs, x = outputs.astype(float), x.astype(float)
        (image, slope), derivative = jax.jvp(
            lambda values: spline.transform(outputs, values, False), (x,), (np.ones(len(x)),)
        )
        np.testing.assert_allclose(derivative[0][11:], slope[11:], rtol=1e-7)
        np.testing.assert_allclose(spline.transform(outputs, image, True)[0], x, atol=1e-7)
        np.testing.assert_allclose(image[np.array([0, 8])], [0, 1], atol=1e-9)


def test_coupling_flow_learns_annulus():
    result = kallen.integrate(ANNULUS.f, ANNULUS.bounds, rtol=1e-4, sampler="coupling", call_cost=1e-3, seed=1)
    assert ANNULUS.f(result.sampler.sample(20_000, seed=1)[0]).mean() > 0.896


@pytest.mark.parametrize(
    "sampler",
    ["vegas", "foam", METHODS["quadratic"], METHODS["maf"], kallen.Multichannel([build_breit_wigner_map(0.5, 0.3)])],
)
def test_generate_agrees_with_grid_for_each_sampler(sampler):
    options = {"energy": 14000, "events": 5000, "seed": 1, "helicity_sum": "sampled"}
    reference, run = (kallen.generate("p p > t t~", sampler=choice, **options) for choice in ("grid", sampler))
    assert run.sampler.name != "grid" and run.error < 3e-3 * run.cross_section
    assert abs(run.cross_section - reference.cross_section) < 4 * np.hypot(run.error, reference.error)
    energies = [np.log(generation.events.momenta[generation.events.pdg == 6, 0]) for generation in (reference, run)]
    assert abs(energies[0].mean() - energies[1].mean()) < 4 * energies[0].std() * np.sqrt(2 / 5000)
