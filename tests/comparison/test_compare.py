import html.parser

import numpy as np
from scipy import stats

import kallen
from kallen.comparison.histograms import WeightedSample, build_histogram, compute_correlations
from kallen.comparison.observables import compute_observables


def sample_signed_normal(rng, count, shift=0.0):
    """Return points and weights of a standard normal. With |w| the distribution is wider."""
    x = np.concatenate([rng.normal(shift, 1, (count, 2)), rng.normal(0, 2, (2 * (count // 3), 2))])
    return x, np.repeat([1, 1, -1], [count, count // 3, count // 3]) * rng.uniform(0.5, 1.5, len(x))


def test_chi2_and_correlation_pulls_have_nominal_distributions_for_signed_grouped_weights():
    rng, p_values, pulls = np.random.default_rng(1), [], []
    for _ in range(300):
        (a, w), b = sample_signed_normal(rng, 3000), rng.normal(size=(2000, 2))
        # Each event has a counter-event nearby, which nearly cancels a large weight.
        b, v = np.repeat(b, 2, axis=0) + rng.normal(0, 1e-4, (4000, 2)), np.tile([3.0, -2.0], 2000)
        samples = [
            WeightedSample(dict(zip("xy", a.T)), w / w.sum(), np.arange(len(w))),
            WeightedSample(dict(zip("xy", b.T)), v / v.sum(), np.arange(4000) // 2),
        ]
        p_values.append(build_histogram("x", samples).p_value)
        pulls.append(compute_correlations("xy", samples).pulls[0, 1])
    assert stats.kstest(p_values, "uniform").pvalue > 1e-3 and stats.kstest(pulls, "norm").pvalue > 1e-3


def test_compare_uses_signs_of_weights():
    rng = np.random.default_rng(2)
    (a, w), b = sample_signed_normal(rng, 12_000), rng.normal(size=(20_000, 2))
    same, unsigned = kallen.compare(a, b, w, seed=1), kallen.compare(a, b, abs(w), seed=1)
    assert same.compatible and abs(same.classifier.area - 0.5) < 0.02 and "compatible" in str(same)
    assert not unsigned.compatible and unsigned.classifier.significance > 6 and "DIFFER in x[" in str(unsigned)


def test_classifier_detects_difference_missed_by_histograms_and_correlations():
    rng = np.random.default_rng(3)
    (a, w), b = sample_signed_normal(rng, 12_000), rng.normal(size=(20_000, 2))
    b[:, 1] = np.where(rng.random(20_000) < 0.3, b[:, 0] * rng.choice([1, -1], 20_000), b[:, 1])
    result = kallen.compare(a, b, w, seed=1)
    assert len(result.findings) == 1 and "classifier" in result.findings[0] and result.classifier.area > 0.55


def test_compare_gives_no_verdict_for_few_events():
    result = kallen.compare(np.arange(20), np.arange(20) + 1)
    assert "too few" in result.verdict and result.compatible is None


def test_histogram_resolves_narrow_column():
    rng = np.random.default_rng(5)
    values = [1.7e9 + rng.normal(shift, 100, 100_000) for shift in (0, 5)]
    actual = build_histogram("x", [WeightedSample({"x": x}, np.full(len(x), 1e-5), np.arange(len(x))) for x in values])
    assert actual.ndf > 30 and actual.p_value < 1e-6


def test_histogram_with_pilot_binning_counts_all_events():
    rng = np.random.default_rng(6)
    x, w = rng.normal(size=(2, 2, 400_000)), rng.normal(2, 1, (2, 400_000))
    x[:, 0, ::10], w = np.nan, w / w.sum(axis=1, keepdims=True)
    samples = [WeightedSample(dict(zip("xy", points)), weights, np.arange(400_000)) for points, weights in zip(x, w)]
    actual = build_histogram("x", samples)
    edges = [-np.inf, *actual.edges[1:-1], np.inf]
    expected = [np.histogram(points[0], edges, weights=weights)[0] for points, weights in zip(x, w)]
    np.testing.assert_allclose(actual.fractions, expected, atol=1e-10)
    assert actual.ndf == 40 and actual.p_value > 1e-3
    unweighted = [
        WeightedSample(
            {"x": points[1], "y": points[1] + rng.normal(size=400_000)}, 0 * w[0] + 1 / 4e5, samples[0].groups
        )
        for points in x
    ]
    spearman = 6 / np.pi * np.arcsin(0.5**0.5 / 2)
    np.testing.assert_allclose(compute_correlations("xy", unweighted).matrices[:, 0, 1], spearman, atol=0.01)


def test_observables_rank_jets_by_pt_in_every_chunk():
    rng = np.random.default_rng(7)
    counts = rng.integers(1, 4, 40_000)
    momenta = rng.normal(0, 50, (counts.sum(), 4)) * [0, 1, 1, 0]
    momenta[:, 0] = np.hypot(momenta[:, 1], momenta[:, 2])
    events = kallen.Events.from_arrays(counts, pdg=rng.choice([21, 1, -2], len(momenta)), momenta=momenta)
    ranked = [[*sorted(pts, reverse=True), np.nan, np.nan][:3] for pts in np.split(momenta[:, 0], events.offsets[1:-1])]
    actual = compute_observables(events, events[:100])[0]
    np.testing.assert_allclose(
        [actual[f"pT(jet {rank})"] for rank in (1, 2, 3)], np.transpose(ranked), rtol=1e-5, atol=0.01
    )


def test_report_is_self_contained_and_escapes_names(tmp_path):
    rng, name, tags = np.random.default_rng(4), "<script>$\\x$ & '\"", []
    result = kallen.compare(
        *rng.normal([[[0]], [[1]]], 1, (2, 900, 2)), names=[name, "y"], titles=[name, "<b>"], seed=1
    )
    kallen.write_report(result, tmp_path / "page.html")
    parser = html.parser.HTMLParser()
    parser.handle_starttag = lambda tag, attributes: tags.append((tag, dict(attributes)))
    parser.feed(text := (tmp_path / "page.html").read_text())
    images = [attributes for tag, attributes in tags if tag == "img"]
    assert (
        len(images) == 3
        and all(image["src"].startswith("data:") for image in images)
        and name in [image["alt"] for image in images]
    )
    assert not {"script", "link", "a"} & {tag for tag, _ in tags} and html.escape(result.verdict) in text
