"""Lorentz frames, one for each event. Four-vectors are (4, n) arrays of E, px, py, pz."""

from typing import NamedTuple

import numpy as np

from kallen.kinematics.four_vectors import minkowski_dot
from kallen.kinematics.observables import Array, compute_transverse_mass


class Frame(NamedTuple):
    """The four axes of a frame, as four-vectors in the laboratory frame."""

    t: Array
    x: Array
    y: Array
    z: Array

    def project_momentum(self, p: Array) -> Array:
        """Return the components of the laboratory momentum `p` in this frame."""
        return np.array([sign * minkowski_dot(list(p), list(axis)) for sign, axis in zip((1, -1, -1, -1), self)])

    def rotate_about_z(self, angle: Array) -> "Frame":
        cosine, sine = np.cos(angle), np.sin(angle)
        return self._replace(x=cosine * self.x + sine * self.y, y=cosine * self.y - sine * self.x)

    def rotate_about_y(self, cosine: Array) -> "Frame":
        """Rotate z towards x by the polar angle with this `cosine`."""
        sine = np.sqrt(np.maximum(1 - cosine**2, 0))
        return self._replace(x=cosine * self.x - sine * self.z, z=cosine * self.z + sine * self.x)

    def boost_along_axis(self, axis: str, momentum: Array, mass: Array) -> "Frame":
        """Return the rest frame of a particle with `mass`, and with `momentum` along `axis`."""
        sinh, direction = momentum / np.maximum(mass, 1e-9), getattr(self, axis)
        cosh = np.sqrt(1 + sinh**2)
        return self._replace(t=cosh * self.t + sinh * direction, **{axis: sinh * self.t + cosh * direction})

    def boost_to_rest_frame(self, pt: Array, pz: Array, mass: Array) -> "Frame":
        """Return the rest frame of a particle whose `pt` lies along x, by a boost along z and then one along x."""
        return self.boost_along_axis("z", pz, compute_transverse_mass(pt, mass)).boost_along_axis("x", pt, mass)
