"""The GPU against the CPU. `test_simulated_device.py` runs these without a GPU."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from flat import compute_pt
from reference import CARDS, ROOT, assert_cross_section_agrees, load_reference_rows
from toy_problems import MAPS

import kallen
from kallen.beams import lhapdf_reader
from kallen.beams.pdf import Pdf
from kallen.events.events import PARTICLE_FIELDS
from kallen.generation.card import read_card
from kallen.generation.plan import resolve_plan
from kallen.rng.counter_based import Stream
from kallen.runtime.device import to_host
from kallen.runtime.device_selection import open_device
from kallen.samplers.grid import GridSampler

pytestmark = pytest.mark.gpu
DATA = ROOT / "tests" / "data"
TRAINED, TOPS_PB = DATA / "format-2" / "tt_1j.kallen", (886.247, 2.48)
ISOLATED = {"photon": {"pt_min": 30}, "isolation": {"radius": 0.4, "exponent": 2, "fraction": 0.025}}


@pytest.fixture(scope="module", autouse=True)
def gpu():
    try:
        return open_device("gpu")
    except kallen.InputError as error:
        pytest.skip(str(error))


def assert_close(on_gpu, on_cpu, rtol=1e-10):
    np.testing.assert_allclose(to_host(on_gpu), on_cpu, rtol=rtol, atol=0)


def test_random_numbers_equal_cpu(gpu):
    indices = np.arange(10**12, 10**12 + 1001)
    assert_close(Stream(1).draw_uniforms(gpu.upload(indices), 7), Stream(1).draw_uniforms(indices, 7), 0)


def test_matrix_elements_match_cpu():
    for row in load_reference_rows("matrix_elements")[::4]:
        process, momenta = kallen.Process(row["process"]), np.array(row["momenta"])
        momenta = momenta.reshape(-1, len(process.pdg), 4).repeat(5, axis=0)
        couplings = np.linspace(0.1, 0.2, len(momenta))
        assert_close(
            process.matrix_element(momenta, couplings, device="gpu"), process.matrix_element(momenta, couplings)
        )


def test_pdfs_match_cpu_inside_and_outside_grid(gpu):
    pdf, rng = (
        Pdf(lhapdf_reader.find_pdf_set(lhapdf_reader.BUILT_IN_SET_NAME, Path())[0].read_member(0)),
        np.random.default_rng(1),
    )
    x, q = 10 ** rng.uniform([[-10], [0]], [[-0.3], [4.3]], (2, 999))
    assert_close(pdf.evaluate_xf([21, 1, -2], gpu.upload(x), gpu.upload(q)), pdf.evaluate_xf([21, 1, -2], x, q))


@pytest.mark.parametrize(
    ("source", "keywords"),
    [
        (CARDS / "ee_tt_chain_500.toml", {}),
        (CARDS / "z_2j.toml", {"phase_space": "chili", "scale": "H'T/2"}),
        (CARDS / "tt_1j.toml", {"phase_space": "recursive", "helicity_sum": "sampled", "flavour_sum": "sampled"}),
        ("p p > a j j", {"energy": 13000, "cuts": ISOLATED | {"jet": {"pt_min": 30}, "jet_jet": {"dr_min": 0.4}}}),
    ],
)
def test_integrand_matches_cpu(gpu, source, keywords):
    integrand = resolve_plan(read_card(source, keywords)).create_integrand()
    points = GridSampler.create_uniform(integrand.space).sample(3000, seed=1)[0]
    on_cpu, on_gpu = (integrand(array).values for array in (points, gpu.upload(points)))
    # A few points have nearly parallel momenta, which magnify the different rounding of fused multiply-adds.
    errors = abs(to_host(on_gpu) - on_cpu)[on_cpu != 0] / abs(on_cpu[on_cpu != 0])
    assert len(errors) > 100 and np.array_equal(to_host(on_gpu) == 0, on_cpu == 0)
    assert np.quantile(errors, 0.95) < 1e-10 and errors.max() < 1e-6
    expected, actual = (integrand.compute_kinematics(array) for array in (points, gpu.upload(points)))
    is_inside = expected.jacobians > 0
    assert np.quantile(abs(to_host(actual.jacobians)[is_inside] / expected.jacobians[is_inside] - 1), 0.99) < 1e-10
    assert np.array_equal(to_host(actual.points.rows), expected.points.rows)


@pytest.mark.parametrize("path", sorted((DATA / "format-1").glob("*.kallen")), ids=lambda path: path.stem)
def test_sampler_density_matches_cpu(path):
    sampler = kallen.load(path, maps=MAPS * (path.stem == "multichannel"))
    points, densities = sampler.sample(700, seed=1, device="gpu")
    assert not isinstance(points, np.ndarray)
    assert_close(densities, sampler.density(points), 1e-4)
    np.testing.assert_allclose(to_host(points), sampler.sample(700, seed=1)[0], rtol=1e-3, atol=1e-4)


def test_flow_blocks_do_not_overlap(gpu):
    count = 3 * gpu.choose_batch_size(1 << 16, 256, 1 << 16) + 5
    points = to_host(kallen.load(DATA / "format-1" / "coupling.kallen").sample(count, seed=1, device="gpu")[0])
    assert len(np.unique(points, axis=0)) == count


def test_trained_file_gives_cpu_events_and_downloads_only_events(gpu):
    keywords = {"source": TRAINED, "events": 300, "seed": 1, "variations": "scales"}
    initial_byte_count = getattr(gpu, "downloaded_bytes", 0)
    on_gpu, on_cpu = (kallen.generate(**keywords, device=device) for device in ("gpu", "cpu"))
    assert getattr(gpu, "downloaded_bytes", 0) - initial_byte_count < 300 * 700 < on_gpu.calls * 40
    assert_cross_section_agrees(on_gpu, *TOPS_PB)
    for name in PARTICLE_FIELDS:
        np.testing.assert_allclose(getattr(on_gpu.events, name), getattr(on_cpu.events, name), rtol=1e-3, atol=0.05)
    assert_close(*(run.events.variations / run.events.weights[:, None] for run in (on_gpu, on_cpu)), 1e-4)


def test_gpu_trained_network_works_on_cpu():
    trained = kallen.train(CARDS / "tt_0j.toml", events=100_000, sampler="neural", device="gpu", seed=1)
    run = kallen.generate(trained, events=20_000, seed=1)
    assert trained.efficiency > 0.75 and run.efficiency == pytest.approx(trained.efficiency, rel=0.01)
    assert_cross_section_agrees(trained, 846.333, 0.67)


@pytest.mark.parametrize(
    "keywords",
    [
        {"phase_space": "recursive", "helicity_sum": "sampled"},
        {"cut": lambda p, pdg: p[:, 2, 0] > 0, "scale": lambda p, pdg: 91.188 + 0 * p[:, 2, 0]},
    ],
)
def test_generate_supports_recursive_map_and_callbacks(keywords):
    assert_cross_section_agrees(
        kallen.cross_section(CARDS / "tt_0j.toml", **keywords, rtol=1.9e-3, device="gpu", seed=1), 846.333, 0.67
    )
    run = kallen.generate(CARDS / "tt_0j.toml", **keywords, events=99, unweighting="strict", device="gpu", seed=1)
    assert len(set(run.events.weights)) == 1 and (run.events.helicities != 9).all()


def test_integrate_passes_device_arrays():
    def f(x):
        assert not isinstance(x, np.ndarray)
        return np.stack(
            [np.exp(-(x[:, 0] ** 2) - x[:, 1]) * x[:, 2], x[:, 0] ** 2 * np.exp(-(x[:, 0] ** 2)) + 0 * x[:, 1]], 1
        )

    result = kallen.integrate(f, [(-np.inf, np.inf), (0, 2), range(20)], rtol=3e-4, device="gpu", seed=1)
    exact = np.sqrt(np.pi) * np.array([190 * (1 - np.exp(-2)), 20])
    assert (abs(result.value - exact) < 4 * result.error).all() and (result.error < 3e-4 * result.value).all()


def test_fit_learns_correlation_and_sign():
    rng = np.random.default_rng(1)
    x = rng.normal(size=(4000, 2)) @ [[1, 0.8], [0, 0.6]]
    model = kallen.fit(x, np.where(x[:, 0] > 1.3, -1, 1), epochs=12, device="gpu", seed=1)
    samples = to_host(model.sample(4000, seed=1, device="gpu")[0])
    assert np.corrcoef(samples.T)[0, 1] == pytest.approx(0.8, abs=0.03)
    assert model.sign([[0, 0], [2, 1.6]]).tolist() == [1, -1]


def test_sample_command_matches_cpu_distribution(tmp_path):
    arguments = [
        "sample",
        DATA / "format-1" / "events.model",
        "--events",
        "20k",
        "--device",
        "gpu",
        "--seed",
        "1",
        "--json",
    ]
    result = json.loads(subprocess.check_output([sys.executable, "-m", "kallen", *arguments], cwd=tmp_path))
    events = kallen.read_events(tmp_path / result["output"])
    assert np.median(compute_pt(events.momenta[events.pdg == 23])) == pytest.approx(27, abs=0.5)
    signs = np.where(events.status == 1, 1, -1 * (events.status == -1))[:, None]
    np.testing.assert_allclose(np.add.reduceat(signs * events.momenta, events.offsets[:-1]), 0, atol=1e-5)
