"""Time `kallen generate` against MadGraph and Sherpa: python -m benchmarks.generation MG5 CARD ... [--sherpa SHERPA]

The peers use the card's process, energy, scale, jet cuts and lepton mass window.
"""

import argparse
import json
import lzma
import os
import re
import sys
import tempfile
import tomllib
from pathlib import Path

from benchmarks import peers
from kallen.beams import lhapdf_reader

SMALL_EVENT_COUNT, LARGE_EVENT_COUNT = 10_000, 1_000_000
SHERPA_PDG_BY_NAME = {"t": 6, "t~": -6, "e+": -11, "e-": 11, "ve": 12, "j": 93}
SHERPA_SETTINGS = {
    "BEAMS": 2212,
    **dict.fromkeys(["PDF_LIBRARY", "MPI_PDF_LIBRARY"], "LHAPDFSherpa"),
    **dict.fromkeys(["PDF_SET", "MPI_PDF_SET"], lhapdf_reader.BUILT_IN_SET_NAME),
    **dict.fromkeys(["SHOWER_GENERATOR", "MI_HANDLER", "FRAGMENTATION"], "None"),
    "ME_GENERATORS": ["Comix"],
    "COLOR_SCHEME": 1,
    "BEAM_REMNANTS": False,
    "ME_QED": {"ENABLED": False},
    "SCALES": "VAR{sqr(91.188)}",
    "EW_SCHEME": "alphamZ",
    "1/ALPHAQED(MZ)": 132.507,
    "WIDTH_SCHEME": "Fixed",
    "PARTICLE_DATA": {
        5: {"Mass": 4.7, "Massive": True},
        6: {"Mass": 173, "Width": 0, "Stable": 1},
        23: {"Mass": 91.188, "Width": 2.441404},
        24: {"Mass": 80.419, "Width": 2.0476},
    },
}
# The αs table is valid only at the fixed scale of the cards.
PDF_INFO = """{Format: lhagrid1, DataVersion: 1, NumMembers: 1, Particle: 2212, OrderQCD: 0, NumFlavors: 5,
 Flavors: [-6,-5,-4,-3,-2,-1,1,2,3,4,5,6,21,22], ErrorType: replicas, XMin: 1.0e-9, XMax: 1, QMin: 1, QMax: 10000,
 MZ: 91.188, AlphaS_Type: ipol, AlphaS_MZ: 0.130, AlphaS_OrderQCD: 1, AlphaS_Qs: [1, 10, 91.188, 1000, 10000],
 AlphaS_Vals: [0.457, 0.200, 0.130, 0.094, 0.074]}"""


def write_pdf_set(parent_directory):
    """Write the built-in PDF as an LHAPDF set in `parent_directory`, and return the directory of the set."""
    directory = Path(parent_directory) / lhapdf_reader.BUILT_IN_SET_NAME
    directory.mkdir()
    (directory / f"{lhapdf_reader.BUILT_IN_SET_NAME}.info").write_text(PDF_INFO)
    (directory / f"{lhapdf_reader.BUILT_IN_SET_NAME}_0000.dat").write_bytes(
        lzma.decompress(lhapdf_reader.BUILT_IN_GRID_PATH.read_bytes())
    )
    return directory


def measure_madgraph(executable, card, event_count):
    """Return MadGraph's CPU seconds for 10,000 events, its events per second, and its cross section as text.

    The first launch includes compilation. The rate comes from a second launch of `event_count` events, if that is not
    0.
    """
    with tempfile.TemporaryDirectory() as directory:
        peers.write_madevent(executable, directory, card["process"])
        first_launch = second_launch = peers.launch_madevent(
            executable, directory, peers.build_madgraph_settings(card, SMALL_EVENT_COUNT)
        )
        if event_count:
            second_launch = peers.launch_madevent(
                executable, directory, peers.build_madgraph_settings(card, event_count) | {"iseed": 2}
            )
    return (
        first_launch[0].cpu_seconds,
        (event_count or SMALL_EVENT_COUNT) / second_launch[0].cpu_seconds,
        "{:.5g} ± {:.2g}".format(*second_launch[1:]),
    )


def measure_sherpa(executable, card, event_count, options):
    """Return Sherpa's CPU seconds for integration and 10,000 events, its events per second, and its cross section.

    The rate comes from a run of `event_count` events, and excludes integration and start-up.
    """
    final_pdgs = [SHERPA_PDG_BY_NAME[name] for name in card["process"].split(">")[1].split()]
    selectors = [["PT", 93, card["cuts"]["jet"]["pt_min"], "E_CMS"], ["Y", 93, -6, 6], ["DR", 93, 93, 0.4, 1000]]
    selectors += [["Mass", 93, 93, 11.9, "E_CMS"], ["Mass", 11, -11, 66, 116]]
    order = {"QCD": "Any", "EW": sum(10 < abs(pdg) < 20 for pdg in final_pdgs)}
    process = {f"93 93 -> {' '.join(map(str, final_pdgs))}": {"Order": order, "Max_Epsilon": 1e-3}}
    settings = {**SHERPA_SETTINGS, "BEAM_ENERGIES": card["energy"] / 2, "PROCESSES": [process], "SELECTORS": selectors}
    with tempfile.TemporaryDirectory() as directory:
        (Path(directory) / "Sherpa.yaml").write_text(json.dumps(settings))
        bundled_pdf_directory = Path(executable).parents[1] / "share" / "SHERPA-MC" / "LHAPDF"
        environment = {**os.environ, "LHAPDF_DATA_PATH": f"{write_pdf_set(directory).parent}:{bundled_pdf_directory}"}
        integration, start_up, run = (
            peers.measure_command(
                [executable, "-e", count, "EVENT_OUTPUT: LHEF[events]", *options], directory, environment
            )
            for count in (0, 1, event_count + 1)
        )
    rate = event_count / (run.cpu_seconds - start_up.cpu_seconds)
    log_text = re.sub(r"\x1b\[[\d;]*m", "", integration.output)
    value, error = map(float, re.findall(r"(\S+) pb \+- \( (\S+) pb", log_text)[-1])
    return integration.cpu_seconds + SMALL_EVENT_COUNT / rate, rate, f"{value:.5g} ± {error:.2g}"


def measure_kallen(card_path, event_count):
    """Run `kallen generate` on `card_path`. Return its resource usage and its JSON result."""
    with tempfile.TemporaryDirectory() as directory:
        command = [
            sys.executable,
            "-m",
            "kallen",
            "generate",
            Path(card_path).resolve(),
            "--events",
            event_count,
            "--seed",
            1,
            "--json",
        ]
        usage = peers.measure_command(command, directory)
    return usage, json.loads(usage.output)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("madgraph", help="the mg5_aMC command")
    parser.add_argument("cards", nargs="+")
    parser.add_argument("--sherpa", help="the Sherpa command")
    parser.add_argument("--events", type=int, default=50_000, help="event count of MadGraph's second run; 0 skips it")
    parser.add_argument("--sherpa-events", type=int, default=3000)
    parser.add_argument("--sherpa-options", nargs="*", default=[], help="such as 'PSI: {NOPT: 8}'")
    arguments = parser.parse_args()
    print("| Card | Program | 10,000 events, s | Events/s | σ, pb | Notes |\n|---|---|---|---|---|---|")
    for path in arguments.cards:
        card = tomllib.loads(Path(path).read_text())
        results = {"MadGraph": measure_madgraph(arguments.madgraph, card, arguments.events)}
        if arguments.sherpa and "pdf" in card:
            results["Sherpa"] = measure_sherpa(
                arguments.sherpa, card, arguments.sherpa_events, arguments.sherpa_options
            )
        for name, (seconds, rate, cross_section) in results.items():
            print(f"| `{Path(path).stem}` | {name} | {seconds:.0f} | {rate:.0f} | {cross_section} | |", flush=True)
        measure_kallen(path, 1)  # Fill the kernel cache.
        (small_usage, _), (large_usage, result) = (
            measure_kallen(path, SMALL_EVENT_COUNT),
            measure_kallen(path, LARGE_EVENT_COUNT),
        )
        seconds, rate = (
            min(peer_result[0] for peer_result in results.values()),
            max(peer_result[1] for peer_result in results.values()),
        )
        print(
            f"| `{Path(path).stem}` | Kallen "
            f"| {small_usage.cpu_seconds:.1f} ({seconds / small_usage.cpu_seconds:.0f}×) "
            f"| {LARGE_EVENT_COUNT / large_usage.cpu_seconds:.0f} "
            f"({LARGE_EVENT_COUNT / large_usage.cpu_seconds / rate:.0f}×) "
            f"| {result['cross_section_pb']:.5g} ± {result['error_pb']:.2g} "
            f"| {result['sampler']}, efficiency {result['efficiency']:.2f}, {large_usage.peak_megabytes:.0f} MB |",
            flush=True,
        )
