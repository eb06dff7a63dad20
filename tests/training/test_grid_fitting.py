import numpy as np

from kallen.montecarlo.sampling import IntegrandValues, SamplingProblem
from kallen.rng.counter_based import Stream
from kallen.samplers.base import SamplingSpace
from kallen.samplers.grid import GridSampler
from kallen.training import api


class RareChannelIntegrand:
    """Each of 20 channels has the integral 1, but channel 0 is non-zero only on `passing_fraction` of its points."""

    space, cost = SamplingSpace(2, 20), 1e-6

    def __init__(self, passing_fraction):
        self.passing_fraction = passing_fraction

    def __call__(self, points):
        is_passing = (abs(points[:, :2] - 0.6) < np.sqrt(self.passing_fraction) / 2).all(axis=1)
        values = np.where(points[:, -1] == 0, is_passing / (self.passing_fraction or 1), 1.0)
        return IntegrandValues(values, values, np.ones(len(points)))


def train_channel_fraction(passing_fraction, seed):
    """Return the fraction of the trained grid's points that belong to channel 0."""
    integrand = RareChannelIntegrand(passing_fraction)
    problem = SamplingProblem(integrand, GridSampler.create_uniform(integrand.space), Stream(seed))
    sampler = api.train_sampler(problem, api.TrainingTarget(event_count=1_000_000), "grid").problem.sampler
    return np.mean(sampler.sample(50_000, seed=1)[0][:, -1] == 0)


def test_training_usually_keeps_channel_whose_first_points_have_zero_weight():
    """The first round expects 0.4 non-zero weights in the channel, whose initial probability is 0.05."""
    assert sum(train_channel_fraction(2e-3, seed) > 0.05 for seed in range(8)) >= 5


def test_training_reduces_channel_that_is_zero_everywhere():
    assert train_channel_fraction(0.0, 1) < 0.025
