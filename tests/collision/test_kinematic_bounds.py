"""All phase spaces share the limits derived from the cuts, so these are tested on independent momenta."""

import numpy as np
import pytest
from flat import sample_flat_momenta

import kallen
from kallen.collision.cut_kernels import PASSED, CutTable, find_failed_cuts
from kallen.collision.cuts import SubprocessCuts, read_cuts
from kallen.jit.table_list import TableList
from kallen.runtime.grouping import group_rows


@pytest.mark.parametrize(
    ("process_text", "cuts"),
    [
        ("g g > g g", {"jet": {"pt_min": 500}}),
        ("g g > t t~ g", {"jet": {"pt_min": 300}}),
        ("g g > g g g", {"jet": {"pt_min": 20}, "ht": {"min": 900}}),
        ("u u~ > ve ve~ z", {"missing": {"pt_min": 400}}),
        ("u u~ > e+ e- g", {"jet": {"pt_min": 100}, "lepton_lepton": {"mass_min": 700}}),
    ],
)
def test_min_total_mass_is_threshold_of_cuts(process_text, cuts):
    process = kallen.Process(process_text)
    subprocess_cuts = SubprocessCuts(read_cuts(cuts), process.subprocesses[0])
    threshold, cut_table = (
        subprocess_cuts.compute_bounds(13600).min_total_mass,
        CutTable.from_cuts(subprocess_cuts.cuts),
    )

    def count_accepted_points(energy):
        momenta = np.ascontiguousarray(sample_flat_momenta(process.masses, energy, 20_000))
        groups = group_rows(np.zeros(len(momenta), int), 1)
        return (find_failed_cuts(TableList([cut_table]), groups, momenta, np.ones(len(momenta)))[0] == PASSED).sum()

    assert count_accepted_points(0.999 * threshold) == 0
    assert count_accepted_points(1.15 * threshold) > 0
