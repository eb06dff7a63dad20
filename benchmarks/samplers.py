"""Time the neural sampler against MadNIS and MadSpace, and Chili and the PDF against MadSpace.

Run `python -m benchmarks.samplers` with madnis, madspace and torch installed. All programs run on one thread.
"""

import tempfile
import time
from dataclasses import replace
from pathlib import Path

import madspace
import numpy as np
import torch
from madnis.integrator import Integrator

import kallen
from benchmarks.generation import write_pdf_set
from kallen.beams import lhapdf_reader
from kallen.beams.pdf import Pdf
from kallen.generation.card import read_card
from kallen.generation.plan import resolve_plan
from kallen.jit.values import LANES
from kallen.montecarlo.sampling import SamplingProblem
from kallen.montecarlo.unweighting import compute_unweighting_efficiency
from kallen.rng.counter_based import Stream
from kallen.runtime.grouping import group_rows
from kallen.samplers.autoregressive import NeuralSampler
from kallen.samplers.grid import GridSampler
from kallen.training import api, network_fitting

CARD_DIRECTORY = Path(__file__).parents[1] / "cards"
TRAINING_CALL_COUNT, TEST_POINT_COUNT = 2_000_000, 1_000_000
BATCH_SIZES = (1024, 8192)
madspace.set_simd_vector_size(LANES)  # MadSpace defaults to scalar code.
CONTEXT = madspace.Context(1)


def measure_microseconds(prepare):
    """Return the CPU microseconds per point at the fastest batch size. `prepare(size)` returns the call to time."""
    medians = []
    for size in BATCH_SIZES:
        call, times = prepare(size), []
        for _ in range(12):
            start = time.process_time()
            call()
            times.append((time.process_time() - start) / size * 1e6)
        medians.append(np.median(times[1:]))
    return min(medians)


def draw_uniforms(size, axis_count):
    return Stream(1).draw_uniforms(np.arange(size), axis_count)


def measure_madspace(function, build_inputs):
    """Return the microseconds per point of the MadSpace `function` on the arrays `build_inputs(size)`."""
    runtime = madspace.FunctionRuntime(function, CONTEXT)

    def prepare(size):
        arrays = [np.asfortranarray(array) for array in build_inputs(size)]
        return lambda: runtime.call(arrays)

    return measure_microseconds(prepare)


def print_row(operation, peer, peer_time, kallen_time):
    print(f"| {operation} | {peer} | {peer_time:.3g} | {kallen_time:.3g} | {peer_time / kallen_time:.1f} |", flush=True)


def compare_neural_samplers():
    """Print the sampling times, and return the training seconds and test weights of Kallen and MadNIS.

    Both networks learn the same integrand, in Kallen's phase space, from the same number of calls.
    """
    integrand = resolve_plan(read_card(CARD_DIRECTORY / "ee_tt_chain_1000.toml", {})).create_integrand()
    axis_count = integrand.space.axis_count
    start = time.process_time()
    problem, grid_call_count = api.train_sampler(
        SamplingProblem(integrand, GridSampler.create_uniform(integrand.space), Stream(1)),
        api.TrainingTarget(10_000),
        "grid",
    )
    sampler = network_fitting.train_network(
        replace(problem, sampler=NeuralSampler.create_untrained(problem.sampler, 1, problem.stream.create_generator())),
        60,
        TRAINING_CALL_COUNT - grid_call_count,
    )
    kallen_seconds, kallen_weights = (
        time.process_time() - start,
        replace(problem, sampler=sampler).branch("test").draw_weights(TEST_POINT_COUNT),
    )

    start = time.process_time()
    madnis = Integrator(
        lambda x: torch.from_numpy(integrand(x.double().numpy()).values * 1e3).to(x.dtype), dims=axis_count
    )
    madnis.train(TRAINING_CALL_COUNT // 1024)
    madnis_seconds, madnis_weights = (
        time.process_time() - start,
        madnis.sample(TEST_POINT_COUNT, batch_size=8192).weights.double().numpy(),
    )

    def prepare_madnis(size):
        return torch.no_grad()(lambda: madnis.flow.sample(size, return_prob=True))

    flow = madspace.Flow(axis_count)
    flow.initialize_globals(CONTEXT)
    kallen_time = measure_microseconds(lambda size: lambda: sampler.sample(size, seed=1))
    print_row("neural sampler, 14 axes", "MadNIS", measure_microseconds(prepare_madnis), kallen_time)
    print_row(
        "neural sampler, 14 axes",
        "MadSpace",
        measure_madspace(flow.forward_function(), lambda size: [draw_uniforms(size, axis_count)]),
        kallen_time,
    )
    return {"Kallen": (kallen_seconds, kallen_weights), "MadNIS": (madnis_seconds, madnis_weights)}


def compare_chili(jet_count):
    """Print the times of the Chili mapping for a W boson and `jet_count` jets."""
    cuts = {"jet": {"pt_min": 30, "eta_max": 6}, "jet_jet": {"dr_min": 0.4}}
    (subprocess_group,) = resolve_plan(
        read_card("u d~ > w+" + " g" * jet_count, {"energy": 14000, "cuts": cuts})
    ).groups
    space, masses = subprocess_group.phase_space, [0.0] * jet_count + [subprocess_group.phase_space.masses[2]]
    maps = space.combine([space])

    def prepare_kallen(size):
        points, groups = draw_uniforms(size, space.axis_count), group_rows(np.zeros(size, np.int64), 1)
        return lambda: maps.map_points(groups, points)

    mapping = madspace.ChiliMapping(jet_count + 1, [6.0] * jet_count + [100.0], [30.0] * jet_count + [0.0])

    def build_inputs(size):
        return [*draw_uniforms(size, mapping.random_dim()).T, *(np.full(size, value) for value in (14000.0, *masses))]

    print_row(
        f"Chili, W + {jet_count} jets",
        "MadSpace",
        measure_madspace(mapping.forward_function(), build_inputs),
        measure_microseconds(prepare_kallen),
    )


def compare_pdf(flavours):
    """Print the times to interpolate the PDF for `flavours`."""
    kallen_pdf = Pdf(lhapdf_reader.find_pdf_set(lhapdf_reader.BUILT_IN_SET_NAME, Path())[0].read_member(0))
    with tempfile.TemporaryDirectory() as directory:
        grid = madspace.PdfGrid(str(write_pdf_set(directory) / f"{lhapdf_reader.BUILT_IN_SET_NAME}_0000.dat"))
    prefix = f"pdf{len(flavours)}"
    grid.initialize_globals(CONTEXT, prefix)

    def build_inputs(size):
        u = draw_uniforms(size, 2)
        return [10 ** (-4 * u[:, 0]), 30 * 30 ** u[:, 1]]

    def prepare_kallen(size):
        x, q = build_inputs(size)
        return lambda: kallen_pdf.evaluate_xf(flavours, x, q)

    madspace_time = measure_madspace(madspace.PartonDensity(grid, flavours, prefix=prefix).function(), build_inputs)
    print_row(f"PDF, {len(flavours)} of the flavours", "MadSpace", madspace_time, measure_microseconds(prepare_kallen))


if __name__ == "__main__":
    torch.set_num_threads(1)
    print("| Work | Peer | Peer, µs | Kallen, µs | Ratio |\n|---|---|---|---|---|")
    for jet_count in (2, 4):
        compare_chili(jet_count)
    for flavours in ([21], [21, 1, 2, 3, 4, -1, -2, -3, -4]):
        compare_pdf(flavours)
    training_results = compare_neural_samplers()
    print("\n| Sampler | Training, s | Efficiency | η at Q = 0.999 | Spread of weights |\n|---|---|---|---|---|")
    for name, (seconds, weights) in training_results.items():
        eta = kallen.efficiency(weights, 0.999).efficiency
        print(
            f"| {name} | {seconds:.0f} | {compute_unweighting_efficiency(weights):.2f} "
            f"| {eta:.2f} | {weights.std() / weights.mean():.2f} |"
        )
