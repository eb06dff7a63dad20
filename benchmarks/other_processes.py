"""Compare with MadGraph on processes that no phase space was tuned for: python -m benchmarks.other_processes MG5"""

import sys
import time

import kallen
from benchmarks.generation import SMALL_EVENT_COUNT, measure_madgraph

_JET_CUTS = {"jet": {"pt_min": 30, "eta_max": 5}, "jet_jet": {"mass_min": 500}}
_LEPTON_CUTS = {"lepton": {"pt_min": 20, "eta_max": 2.5}}
CARDS = [
    {"process": "p p > h j j QCD=0", "energy": 13600, "cuts": _JET_CUTS},
    {"process": "p p > e+ ve mu- vm~", "energy": 13600, "cuts": _LEPTON_CUTS},
    {"process": "p p > e+ e- mu+ mu-", "energy": 13600, "cuts": _LEPTON_CUTS | {"lepton_lepton": {"mass_min": 20}}},
    {"process": "p p > t t~ h", "energy": 13600, "cuts": {}},
    {
        "process": "p p > t t~, (t > b w+, w+ > e+ ve), (t~ > b~ w-, w- > mu- vm~)",
        "energy": 13600,
        "cuts": _LEPTON_CUTS,
    },
]

if __name__ == "__main__":
    print("| Process | MadGraph, pb | Kallen, pb | 10,000 events, s: MadGraph | Kallen |\n" + "|---" * 5 + "|")
    for card in CARDS:
        (seconds, _, madgraph_cross_section), start = measure_madgraph(sys.argv[1], card, 0), time.process_time()
        run = kallen.generate(**card, scale=91.188, events=SMALL_EVENT_COUNT, seed=1)
        print(
            f"| `{card['process']}` | {madgraph_cross_section} | {run.cross_section:.5g} ± {run.error:.2g} "
            f"| {seconds:.0f} | {time.process_time() - start:.1f} |",
            flush=True,
        )
