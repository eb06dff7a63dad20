"""Time the paper's flow (Table 1, 14 axes) against nflows and zuko, on one thread: python -m benchmarks.flows

The training time includes the optimiser step. For Kallen it is the difference between a long and a short `fit`.
"""

import time

import numpy as np
import torch
import zuko
from nflows import distributions, flows, transforms

import kallen

AXIS_COUNT, MAF = 14, kallen.Maf()


def measure_microseconds(task, point_count):
    """Return the CPU microseconds per point of `task`: the minimum of three runs after a warm-up run."""
    times = []
    for _ in range(4):
        start = time.process_time()
        task()
        times.append(time.process_time() - start)
    return 1e6 * min(times[1:]) / point_count


def build_nflows_flow():
    """Return the nflows module, its log density and its sampling function."""
    options = {"num_bins": MAF.n_rqs_knots, "num_blocks": MAF.n_made_layers - 1, "use_residual_blocks": False}
    layers = [
        layer
        for _ in range(MAF.n_flow_layers)
        for layer in (
            transforms.RandomPermutation(AXIS_COUNT),
            transforms.MaskedPiecewiseRationalQuadraticAutoregressiveTransform(AXIS_COUNT, MAF.n_made_units, **options),
        )
    ]
    # The uniform base adds nothing to the log density, so the transform alone does all the work.
    flow = flows.Flow(transforms.CompositeTransform(layers), distributions.StandardNormal([AXIS_COUNT]))._transform
    return flow, lambda x: flow(x)[1], lambda count: flow.inverse(torch.rand(count, AXIS_COUNT))


def build_zuko_flow():
    """Return the zuko module, its log density and its sampling function."""
    flow = zuko.flows.NSF(
        AXIS_COUNT, bins=MAF.n_rqs_knots, transforms=MAF.n_flow_layers, hidden_features=[MAF.n_made_units]
    )
    return flow, lambda x: flow().log_prob(x), lambda count: flow().sample((count,))


def measure_peer(flow, log_density, sample):
    """Return the microseconds per point of sampling and of training `flow`."""
    optimiser, x = torch.optim.Adam(flow.parameters()), torch.rand(MAF.batch_size, AXIS_COUNT)

    def train_four_batches():
        for _ in range(4):
            optimiser.zero_grad()
            (-log_density(x).mean()).backward()
            optimiser.step()

    with torch.no_grad():
        sampling_time = min(measure_microseconds(lambda count=count: sample(count), count) for count in (256, 1024))
    return sampling_time, measure_microseconds(train_four_batches, 4 * MAF.batch_size)


def measure_kallen():
    """Return the microseconds per point of sampling and of training Kallen's flow."""
    x = np.random.default_rng(1).beta(2, 3, (round(64 * MAF.batch_size / 0.9), AXIS_COUNT))
    one_epoch_time, three_epoch_time = (
        measure_microseconds(
            lambda epoch_count=epoch_count: kallen.fit(x, sampler="maf", epochs=epoch_count), 64 * MAF.batch_size
        )
        for epoch_count in (1, 3)
    )
    model = kallen.fit(x, sampler="maf", epochs=1)
    return measure_microseconds(lambda: model.sample(100_000), 100_000), (three_epoch_time - one_epoch_time) / 2


if __name__ == "__main__":
    torch.set_num_threads(1)
    kallen_microseconds = measure_kallen()
    print(
        "| µs per point | Sampling | Training |\n|---|---|---|\n| Kallen | {:.3g} | {:.3g} |".format(
            *kallen_microseconds
        )
    )
    for name, build_peer in [("nflows", build_nflows_flow), ("zuko", build_zuko_flow)]:
        cells = [
            f"{peer_time:.3g} ({peer_time / kallen_time:.3g}×)"
            for peer_time, kallen_time in zip(measure_peer(*build_peer()), kallen_microseconds)
        ]
        print(f"| {name} | {' | '.join(cells)} |")
