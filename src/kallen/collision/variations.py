"""Event weights for varied scales and PDF members, and the resulting uncertainties."""

import math
import re
from collections.abc import Iterable
from statistics import NormalDist
from typing import Any, NamedTuple

import numpy as np

from kallen.amplitudes.interpreter import GroupedPoints
from kallen.beams.beam import BeamPair, PdfMember, create_hadron_beams
from kallen.beams.strong_coupling import MIN_SCALE
from kallen.collision.integrand import CrossSection
from kallen.events.run_info import WeightGroup
from kallen.runtime.device import get_array_namespace
from kallen.samplers.base import Array
from kallen.utils.errors import InputError, make_unknown_name_error

VARIATION_KINDS = ("scales", "pdf")
_SEVEN_POINT_FACTORS = ((1.0, 1.0), (0.5, 0.5), (0.5, 1.0), (1.0, 0.5), (1.0, 2.0), (2.0, 1.0), (2.0, 2.0))


class Variation(NamedTuple):
    """One extra event weight. `mu_r` and `mu_f` are factors on the nominal scales."""

    kind: str
    mu_r: float
    mu_f: float
    beams: BeamPair

    @property
    def name(self) -> str:
        """The weight's name, by the community standard (arXiv 2203.08230)."""
        pdf_id = self.beams.lhapdf_id or (self.beams.pdf_member.index if self.beams.pdf_member else 0)
        return f"MUR{self.mu_r}_MUF{self.mu_f}" + (f"_PDF{pdf_id}" if self.kind == "pdf" else "")


class VariationSet:
    """The variations of a run. `kinds` is an iterable or a comma-separated string of "scales" and "pdf"."""

    def __init__(self, kinds: str | Iterable[str], beams: BeamPair) -> None:
        if not isinstance(kinds, Iterable):
            raise InputError(f'variations must be a string or list such as "scales" or "scales,pdf", not {kinds!r}')
        requested_kinds = [
            kind.strip().lower() for kind in (kinds.split(",") if isinstance(kinds, str) else map(str, kinds))
        ]
        for kind in requested_kinds:
            if kind not in VARIATION_KINDS:
                raise make_unknown_name_error("variation", kind, VARIATION_KINDS)
        self._beams = beams
        self.variations = [
            Variation("scales", *factors, beams) for factors in _SEVEN_POINT_FACTORS if "scales" in requested_kinds
        ]
        if "pdf" in requested_kinds:
            if (
                not beams.pdf_member
                or (member_count := int(beams.pdf_member.pdf_set.info.get_number("NumMembers"))) < 2
            ):
                raise InputError(
                    "the variation 'pdf' needs hadron beams and a pdf with error members; the built-in one has none, "
                    "so set pdf to the directory of a complete set"
                )
            self._pdf_set = pdf_set = beams.pdf_member.pdf_set
            self._combination_rule = str(pdf_set.info.entries.get("ErrorType")).lower()
            self._error_type, *parameter_variations = re.split("[+*]", self._combination_rule)
            if self._error_type not in ("replicas", "hessian", "symmhessian"):
                raise InputError(
                    f"the PDF set {pdf_set.name} has the ErrorType {self._error_type}, which gives no uncertainty: "
                    "choose a pdf of the type replicas, hessian or symmhessian"
                )
            # The last members vary parameters such as αs: two for each parameter, or one if it starts with $ or #.
            self._error_member_count = (
                member_count
                - 1
                - sum(1 if parameter.startswith(("$", "#")) else 2 for parameter in parameter_variations)
            )
            for index in range(member_count):
                varied_beams = create_hadron_beams(beams.pdg, beams.beam_energies, PdfMember(pdf_set, index))
                self.variations.append(Variation("pdf", 1.0, 1.0, varied_beams))

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(variation.name for variation in self.variations)

    def build_weight_groups(self) -> list[WeightGroup]:
        """Return the declarations of the weights for the header of an event file, one group for each kind."""

        def get_attributes(variation: Variation) -> dict[str, object]:
            return {"MUR": variation.mu_r, "MUF": variation.mu_f, "PDF": variation.beams.lhapdf_id}

        kinds = {variation.kind: None for variation in self.variations}
        names_and_rules = {"scales": ("scale_variation", "envelope")}
        if "pdf" in kinds:
            names_and_rules["pdf"] = (self._pdf_set.name, self._combination_rule)
        return [
            WeightGroup(
                *names_and_rules[kind],
                {variation.name: get_attributes(variation) for variation in self.variations if variation.kind == kind},
            )
            for kind in kinds
        ]

    def compute_weight_factors(self, integrand: CrossSection, points: GroupedPoints, mu_r: Array, mu_f: Array) -> Array:
        """Return varied weight / nominal weight for each point's own subprocess, as (points, variations)."""
        xp, groups, luminosities = get_array_namespace(mu_r), integrand.groups, integrand.luminosities
        if not self.variations:
            return xp.empty((len(mu_r), 0))
        group_indices = np.searchsorted(points.starts, xp.arange(len(mu_r)), side="right") - 1
        first_subprocesses = xp.asarray(np.cumsum([0, *(len(group.pdg) for group in groups)]).tolist())
        subprocess_indices = first_subprocesses[group_indices] + points.choices[points.rows, 0]
        incoming_pdg = xp.asarray([pdg for group in groups for pdg in group.pdg[:, :2].tolist()])[subprocess_indices]
        powers = [group.provider.alpha_s_power for group in groups]
        point_powers = None if None in powers else xp.asarray(powers)[group_indices]
        cached_alpha_s_and_factor: list[Any] = []

        def compute_coupling_factor(alpha_s: Array) -> Array:
            """Return a multiple of |M|² at `alpha_s`. It is cached, since PDF members often share their αs."""
            if not (cached_alpha_s_and_factor and (alpha_s == cached_alpha_s_and_factor[0]).all()):
                if point_powers is None:
                    factor = integrand.matrix_element.compute_matrix_elements(points, alpha_s)
                else:
                    factor = alpha_s**point_powers
                cached_alpha_s_and_factor[:] = alpha_s, factor
            return cached_alpha_s_and_factor[1]

        def compute_weights(mu_r_factor: float, mu_f_factor: float, beams: BeamPair) -> Array:
            varied_mu_r, varied_mu_f = (
                np.maximum(scale, MIN_SCALE) for scale in (mu_r_factor * mu_r, mu_f_factor * mu_f)
            )
            densities = luminosities.evaluate_densities(beams, points, varied_mu_f)
            first, second = luminosities.select_densities(densities, incoming_pdg)
            return first * second * compute_coupling_factor(beams.alpha_s(varied_mu_r))

        nominal_weights = compute_weights(1, 1, self._beams)
        return np.column_stack([compute_weights(*variation[1:]) / nominal_weights for variation in self.variations])

    def compute_uncertainties(self, cross_sections: Array) -> dict[str, tuple[float, float]]:
        """Return the (down, up) uncertainty in pb for each kind, from the `cross_sections` of all variations."""
        intervals = {}
        if len(scale_results := cross_sections[[variation.kind == "scales" for variation in self.variations]]):
            intervals["scales"] = (
                float(scale_results[0] - scale_results.min()),
                float(scale_results.max() - scale_results[0]),
            )
        if len(pdf_results := cross_sections[len(scale_results) :]):
            intervals["pdf"] = self._compute_pdf_uncertainty(
                pdf_results[1 : 1 + self._error_member_count] - pdf_results[0]
            )
        return intervals

    def _compute_pdf_uncertainty(self, shifts: Array) -> tuple[float, float]:
        """Return (down, up) at one standard deviation, as LHAPDF 6 does (arXiv 1412.7420).

        `shifts` are the cross sections of the error members minus that of the central member.
        """
        if self._error_type == "replicas":
            deviation = float(shifts.std(ddof=1)) if len(shifts) > 1 else 0.0
            return deviation, deviation
        confidence_level = self._pdf_set.info.get_number("ErrorConfLevel", 68.268949)
        sigma_count = NormalDist().inv_cdf(0.5 + confidence_level / 200) if 0 < confidence_level < 100 else 1
        pairs = (
            shifts[: len(shifts) // 2 * 2].reshape(-1, 2)
            if self._error_type == "hessian"
            else np.outer(shifts, [1, -1])
        )
        down, up = (math.hypot(*np.maximum(sign * pairs, 0).max(axis=1)) / sigma_count for sign in (-1, 1))
        return down, up
