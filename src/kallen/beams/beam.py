"""One beam for each side of the collision, and the kinematics of the pair."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence

from kallen.beams import strong_coupling
from kallen.beams.lhapdf_reader import PdfSet
from kallen.beams.pdf import Pdf
from kallen.beams.strong_coupling import StrongCoupling
from kallen.events.run_info import get_beam_mass
from kallen.runtime.device import get_array_namespace
from kallen.samplers.base import Array
from kallen.utils.errors import InputError

PROTON = 2212
_AT_REST_RTOL = 5e-4
"""An energy this close to the mass, such as 0.938 or 0.9383 for a proton, is a rounded value of the mass."""
_NEGLIGIBLE_ENERGY_SHIFT = 1e-6
"""Relative change of a beam energy below which the mass correction is omitted."""
_SELF_CONJUGATE_PARTONS = (21, 22)


class Beam(ABC):
    """A beam of particles with the PDG id `pdg` and the lab-frame energy `energy`, in GeV."""

    def __init__(self, pdg: int, name: str, energy: float) -> None:
        self.pdg, self.name, self.energy = pdg, name, energy
        mass = get_beam_mass(pdg, math.inf)
        is_at_rest = math.isclose(energy, mass, rel_tol=_AT_REST_RTOL)
        if energy < mass and not is_at_rest:
            raise InputError(
                f"the '{name}' beam has an energy of {energy:g} GeV, which is below its mass of {mass:.6g} GeV: "
                f"raise energy or beam_energies. They include the mass, so a target at rest has {mass:.6g}"
            )
        self.minus_momentum = energy if is_at_rest else mass**2 / (energy + math.sqrt(energy**2 - mass**2))
        """The light-cone component E − |p|, in GeV."""

    @abstractmethod
    def has_parton(self, pdg: int) -> bool:
        """Return whether the particle `pdg` can enter the hard process from this beam."""

    @abstractmethod
    def evaluate_density(self, partons: Sequence[int], x: Array, mu_f: Array) -> Array:
        """Return x f(x, μF) with the shape (len(partons), len(x)). `partons` are PDG ids and may repeat."""


class FixedBeam(Beam):
    """A lepton or photon that enters the hard process with its full energy: f(x) = δ(1 − x)."""

    def has_parton(self, pdg: int) -> bool:
        return pdg == self.pdg

    def evaluate_density(self, partons: Sequence[int], x: Array, mu_f: Array) -> Array:
        """Return ones: the phase space has integrated out the delta function."""
        return get_array_namespace(x).ones((len(partons), len(x)))


class PdfBeam(Beam):
    """A proton or antiproton. `pdf` holds the parton densities of the proton."""

    def __init__(self, pdg: int, energy: float, pdf: Pdf) -> None:
        super().__init__(pdg, "p" if pdg > 0 else "p~", energy)
        self._pdf = pdf

    def has_parton(self, pdg: int) -> bool:
        return self._map_to_proton(pdg) in self._pdf.flavours

    def evaluate_density(self, partons: Sequence[int], x: Array, mu_f: Array) -> Array:
        return self._pdf.evaluate_xf([self._map_to_proton(pdg) for pdg in partons], x, mu_f)

    def _map_to_proton(self, pdg: int) -> int:
        """Return the parton of the proton that has the density of `pdg` in this beam."""
        return pdg if self.pdg > 0 or pdg in _SELF_CONJUGATE_PARTONS else -pdg


class PdfMember:
    """The member `index` of `pdf_set`, loaded for proton beams."""

    def __init__(self, pdf_set: PdfSet, index: int) -> None:
        grid = pdf_set.read_member(index)
        if (particle := grid.info.get_number("Particle")) != PROTON:
            raise InputError(
                f"the PDF set {pdf_set.name} describes the particle {particle:g}: choose a pdf of the proton ({PROTON})"
            )
        self.pdf_set, self.index, self.pdf, self.digest = pdf_set, index, Pdf(grid), grid.digest
        self.name = f"{pdf_set.directory or pdf_set.name}" + (f"/{index}" if index else "")
        """The value of the card key `pdf` that selects this member."""
        set_index = int(pdf_set.info.get_number("SetIndex", 0))
        self.lhapdf_id = set_index and set_index + index
        """The global LHAPDF id, or 0 if the set has none."""


class BeamPair:
    """Two colliding beams in the lab frame, and the αs that belongs to them. `beams[0]` moves along +z.

    `pdf_member` is the PDF of hadron beams, and None for leptons and photons.
    """

    def __init__(self, beams: tuple[Beam, Beam], alpha_s: StrongCoupling, pdf_member: PdfMember | None = None) -> None:
        self.beams, self.alpha_s, self.pdf_member = beams, alpha_s, pdf_member
        self.pdg = beams[0].pdg, beams[1].pdg
        self.names = f"{beams[0].name} {beams[1].name}"
        self.beam_energies = beams[0].energy, beams[1].energy
        """In GeV, including the masses, as on the card and in the header of an event file."""
        self.max_parton_energies = _compute_parton_energies(*beams)
        """The energies of massless incoming partons at x = 1, in GeV."""
        self.centre_of_mass_energy = 2 * math.sqrt(math.prod(self.max_parton_energies))
        """The centre-of-mass energy √s, in GeV."""
        self.pdf_name = pdf_member.name if pdf_member else ""
        self.lhapdf_id = pdf_member.lhapdf_id if pdf_member else 0
        self.pdf_digest = pdf_member.digest if pdf_member else ""
        self.is_hadronic = all(isinstance(beam, PdfBeam) for beam in beams)
        self.is_mirror_symmetric = (
            self.is_hadronic
            and self.pdg[0] == self.pdg[1]
            and self.max_parton_energies[0] == self.max_parton_energies[1]
        )

    def has_partons(self, partons: Sequence[int]) -> bool:
        """Return whether each beam contains its entry of `partons`, a pair of PDG ids."""
        return all(beam.has_parton(pdg) for beam, pdg in zip(self.beams, partons))

    def compute_xf(self, side: int, partons: Sequence[int], x: Array, mu_f: Array) -> Array:
        """Return x f(x, μF) of the beam `side` (0 or 1), with the shape (len(partons), len(x))."""
        return self.beams[side].evaluate_density(partons, x, mu_f)


def create_hadron_beams(pdg: tuple[int, int], energies: tuple[float, float], pdf_member: PdfMember) -> BeamPair:
    """Return protons or antiprotons with the parton densities and the αs of `pdf_member`."""
    first, second = (PdfBeam(pdg[side], energies[side], pdf_member.pdf) for side in (0, 1))
    return BeamPair((first, second), strong_coupling.build_pdf_coupling(pdf_member.pdf.info), pdf_member)


def _compute_parton_energies(first: Beam, second: Beam) -> tuple[float, float]:
    """Return the energies of two massless, opposite momenta that have the same sum as the two beams.

    They are (E ± pz) / 2 of that sum, so ŝ = x₁ x₂ s with s = m₁² + m₂² + 2 (E₁ E₂ + |p₁| |p₂|), and x is a parton's
    energy fraction in the centre-of-mass frame. Equal beam energies (the card key `energy`) define that frame.
    """
    shift = (second.minus_momentum - first.minus_momentum) / 2
    if first.energy == second.energy or abs(shift) < _NEGLIGIBLE_ENERGY_SHIFT * min(first.energy, second.energy):
        return first.energy, second.energy
    return first.energy + shift, second.energy - shift
