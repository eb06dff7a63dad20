"""Momenta for tests and benchmarks, generated without Kallen's phase-space maps."""

import numpy as np


def boost_momenta(momenta, velocity):
    """Boost (..., 4) momenta by a velocity that broadcasts against (..., 3)."""
    velocity = np.asarray(velocity)
    gamma = 1 / np.sqrt(1 - (velocity**2).sum(-1, keepdims=True))
    projection = (momenta[..., 1:] * velocity).sum(-1, keepdims=True)
    spatial = momenta[..., 1:] + gamma * (gamma / (gamma + 1) * projection + momenta[..., :1]) * velocity
    return np.concatenate([gamma * (momenta[..., :1] + projection), spatial], -1)


def compute_mass(momenta):
    return np.sqrt(np.maximum(momenta[..., 0] ** 2 - (momenta[..., 1:] ** 2).sum(-1), 0))


def compute_pt(momenta):
    return np.hypot(momenta[..., 1], momenta[..., 2])


def sample_flat_momenta(masses, energy, count, seed=0):
    """Return (count, legs, 4): two beams projection z and RAMBO's final state (Kleiss, Stirling and Ellis, 1986)."""
    rng = np.random.default_rng(seed)

    def rescale_to_mass_shell(spatial, masses):
        """Scale all three-momenta by one factor, found by Newton's method, so that the energies add up to `energy`."""
        scale, squares, masses = np.ones((count, 1)), (spatial**2).sum(-1), np.asarray(masses)
        for _ in range(30):
            energies = np.sqrt(masses**2 + scale**2 * squares)
            scale -= (energies.sum(1, keepdims=True) - energy) / (scale * squares / energies).sum(1, keepdims=True)
        return np.concatenate([energies[..., None], scale[..., None] * spatial], -1)

    directions = rng.normal(size=(count, len(masses) - 2, 3))
    directions /= np.linalg.norm(directions, axis=-1, keepdims=True)
    q = rng.gamma(2, size=(*directions.shape[:2], 1)) * np.concatenate([directions[..., :1] * 0 + 1, directions], -1)
    total = q.sum(1, keepdims=True)
    final = boost_momenta(q, -total[..., 1:] / total[..., :1])[..., 1:] * (energy / compute_mass(total))[..., None]
    beams = np.tile([[0, 0, energy / 2], [0, 0, -energy / 2]], (count, 1, 1))
    return np.concatenate([rescale_to_mass_shell(beams, masses[:2]), rescale_to_mass_shell(final, masses[2:])], 1)
