"""Reproduce the six tables of arXiv 2302.10449: python -m benchmarks.jets DIRECTORY [ROW ...] [--maps basic ...]

This takes hours. Each finished measurement is saved in DIRECTORY, so repeating the command resumes it. A row name is,
for example, W+3j or 4j. At the end the tables are printed, and the weights plotted in DIRECTORY/weights.png.
"""

import argparse
import json
import logging
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from benchmarks.jets import cells, tables
from benchmarks.jets.rows import ROWS
from kallen.utils.atomic_files import AtomicOutputFile


def save_measurement(path, row_name, phase_space, seconds):
    """Measure the row `row_name` with `phase_space`, and save the result as JSON at `path`."""
    logging.disable(logging.WARNING)
    text = json.dumps(cells.measure_row(ROWS[row_name], phase_space, seconds))
    with AtomicOutputFile(path, force=True).open_for_writing() as file:
        file.write(text.encode())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("rows", nargs="*", default=sorted(ROWS, key=lambda name: ROWS[name].level))
    parser.add_argument(
        "--maps",
        nargs="*",
        default=["auto", *tables.PHASE_SPACES[:2]],
        help="phase spaces; auto is basic for most rows",
    )
    parser.add_argument(
        "--seconds", type=float, default=8, help="nominal network training time for a table's first row"
    )
    arguments = parser.parse_args()
    arguments.directory.mkdir(exist_ok=True)
    for phase_space in arguments.maps:
        for name in arguments.rows:
            if not (path := arguments.directory / f"{name} {phase_space}.json").exists():
                # A new process for each measurement isolates its peak memory.
                with ProcessPoolExecutor(1) as pool:
                    pool.submit(save_measurement, path, name, phase_space, arguments.seconds).result()
    results = {tuple(path.stem.split()): json.loads(path.read_text()) for path in arguments.directory.glob("*.json")}
    print(tables.format_markdown(results))
    tables.plot_weights(results).savefig(arguments.directory / "weights.png", dpi=80)
