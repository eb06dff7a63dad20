"""The process and the published results of each table row."""

from typing import NamedTuple

JET_CUTS = {"jet": {"pt_min": 30, "eta_max": 6}, "jet_jet": {"dr_min": 0.4}}
_PHOTON_CUTS = {"photon": {"pt_min": 30}, "isolation": {"radius": 0.4, "exponent": 2, "fraction": 0.025}}
_LEPTON_CUTS = {"lepton_lepton": {"mass_min": 66, "mass_max": 116}}
_FAMILIES = {"W+": ("e+ ve", {}), "Z+": ("e+ e-", _LEPTON_CUTS), "h+": ("h", {}), "photon+": ("a", _PHOTON_CUTS)}
_FAMILIES |= {"tt+": ("t t~", {}), "": ("", {})}
# Δσ/σ in ‰ and η for Sherpa, Chili and basic Chili; then, with colours summed, for Chili and basic Chili with a flow.
_PUBLISHED = """
W+1j 0.5 7e-2 0.6 9e-2 0.6 9e-2 0.4 0.2 0.2 0.4
W+2j 1.2 9e-3 1.1 2e-2 1.2 1e-2 0.7 4e-2 0.7 5e-2
W+3j 2.0 1e-3 2.0 4e-3 2.9 2e-3
W+4j 3.7 2e-4 4.9 7e-4 6.0 3e-4
W+5j 7.2 4e-5 22 1e-5 26 1e-5
Z+1j 0.4 0.2 0.5 0.1 0.5 0.1 0.4 0.2 0.1 0.5
Z+2j 0.8 2e-2 0.8 3e-2 1.0 2e-2 0.6 5e-2 0.6 6e-2
Z+3j 1.3 4e-3 1.6 7e-3 2.5 4e-3
Z+4j 2.2 8e-4 3.6 1e-3 5.0 6e-4
Z+5j 3.7 1e-4 11 1e-4 13 2e-4
h+1j 0.4 0.2 0.4 0.2 0.4 0.2 0.2 0.5 0.05 0.8
h+2j 0.8 2e-2 0.6 5e-2 0.6 5e-2 0.3 0.1 0.3 0.2
h+3j 1.4 3e-3 0.9 2e-2 0.9 2e-2
h+4j 2.4 6e-4 1.6 6e-3 1.7 7e-3
h+5j 4.5 1e-4 3.2 1e-3 3.6 1e-3
photon+1j 0.4 0.2 0.6 0.1 0.6 0.1 0.6 0.2 0.1 0.5
photon+2j 1.1 7e-3 2.2 3e-3 3.7 1e-3 1.8 5e-3 1.4 9e-3
photon+3j 2.4 5e-4 4.9 4e-4 10 1e-4
photon+4j 5.0 7e-5 20 3e-5 30 4e-5
photon+5j 9.3 2e-5 28 7e-6 36 2e-6
tt+0j 0.6 0.1 0.6 0.1 0.6 0.1 0.1 0.6 0.05 0.7
tt+1j 0.9 2e-2 0.6 6e-2 0.9 3e-2 0.2 0.3 0.3 0.2
tt+2j 1.4 4e-3 0.9 2e-2 1.4 1e-2
tt+3j 2.6 7e-4 1.5 7e-3 2.9 2e-3
tt+4j 4.0 1e-4 3.2 1e-3 3.5 8e-4
2j 0.6 5e-2 0.4 0.1 0.5 7e-2 0.2 0.4 0.08 0.6
3j 1.2 5e-3 1.0 1e-2 1.8 7e-3 0.5 6e-2 0.7 3e-2
4j 2.5 5e-4 2.0 3e-3 3.4 1e-3
5j 4.7 9e-5 5.1 6e-4 8.1 2e-4
6j 7.0 2e-5 15 5e-5 14 4e-5
"""


class Row(NamedTuple):
    """One process, with its published values of each metric ("precision" and "eta")."""

    card: dict
    jet_count: int
    level: int
    """From 0 for a table's first row to 4 for its last."""
    published: dict[str, list[float]]

    def compute_target(self, metric):
        """Return the value of `metric` that Kallen aims for; docs/many-jets.md gives the rule."""
        if metric == "precision":
            return min(self.published[metric]) / 2
        best = max(self.published[metric])
        return (1 + best) / 2 if best > 0.4 else best * (10 if self.jet_count >= 3 else 2)


def _parse_row(index, name, *published_values):
    """Return `name` and the `Row` for line `index` of the published table."""
    (other_particles, cuts), jet_count, values = _FAMILIES[name[:-2]], int(name[-2]), list(map(float, published_values))
    card = {
        "process": f"p p > {other_particles}{' j' * jet_count}{' HIG=1' * (other_particles == 'h')}",
        "energy": 14000,
        "cuts": JET_CUTS | cuts,
    }
    return name, Row(card, jet_count, index % 5, {"precision": values[::2], "eta": values[1::2]})


ROWS = dict(_parse_row(index, *line.split()) for index, line in enumerate(_PUBLISHED.strip().splitlines()))
