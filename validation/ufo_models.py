"""Compare matrix elements of UFO models with MadGraph's values in JSON files. The exit code is 1 if any differs.

The models must be in KALLEN_MODEL_PATH. `validation.ufo_references` writes such files.
"""

import argparse
import json
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import kallen

RTOL = 1e-9


def compare_file(path: Path, pattern: str = "") -> int:
    """Print the deviation of each process of `path` whose text contains `pattern`. Return the number of failures."""
    references, failure_count = json.loads(path.read_text()), 0
    model = "-".join(filter(None, (references["model"], references["restriction"])))
    with tempfile.TemporaryDirectory() as directory:
        (card_path := Path(directory) / "param_card.dat").write_text(references["param_card"])
        for entry in (entry for entry in references["processes"] if pattern in entry["process"]):
            start, expected = time.process_time(), np.array(entry["me2"])
            try:
                values = kallen.Process(entry["process"], model=model, param_card=card_path).matrix_element(
                    entry["momenta"]
                )
            except kallen.InputError as error:
                agrees, result = False, f"refused: {error}"
            else:
                deviation = (
                    np.abs(values - expected).max() if not expected.all() else np.abs(values / expected - 1).max()
                )
                agrees = deviation <= RTOL
                result = f"{deviation:.0e}" if agrees else f"{values} instead of {expected}"
            failure_count += not agrees
            verdict, seconds = "ok" if agrees else "FAILED", time.process_time() - start
            print(f"{verdict:6} {model:20.20} {entry['process']:60.60} {seconds:5.2f} s  {result}", flush=True)
    return failure_count


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m validation.ufo_models", description=__doc__)
    parser.add_argument("paths", type=Path, nargs="+")
    parser.add_argument("--pattern", default="", help="compare only the processes whose text contains this")
    options = parser.parse_args()
    return int(sum(compare_file(path, options.pattern) for path in options.paths) > 0)


if __name__ == "__main__":
    sys.exit(main())
