"""Measure the event rate from a trained run: python -m benchmarks.trained_rates CARD[:EVENTS] ...

Training targets EVENTS events (default 100,000), and a tenth of them are generated and written. `benchmarks.generation`
measures the peers.
"""

import logging
import sys
import tempfile
import time
from pathlib import Path

import kallen

if __name__ == "__main__":
    logging.disable(logging.WARNING)
    print("| Card | Training, s | Events/s | Efficiency | σ, pb |\n" + "|---" * 5 + "|")
    for card, _, event_count_text in (argument.partition(":") for argument in sys.argv[1:]):
        start, event_count = time.process_time(), int(float(event_count_text or 1e5))
        trained, training_end = kallen.train(card, events=event_count, seed=1), time.process_time()
        with tempfile.TemporaryDirectory() as directory:
            run = kallen.generate(trained, events=event_count // 10, output=Path(directory) / "a.lhe.gz", seed=1)
        print(
            f"| `{Path(card).stem}` | {training_end - start:.0f} "
            f"| {run.event_count / (time.process_time() - training_end):,.0f} "
            f"| {run.efficiency:.2g} | {run.cross_section:.5g} ± {run.error:.2g} |",
            flush=True,
        )
