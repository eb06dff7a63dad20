"""Measure writing, start-up, memory and scaling of production runs: python -m benchmarks.production [CARD]

The scaling measurement needs two idle cores.
"""

import os
import sys
import tempfile
import time
from pathlib import Path

import kallen
from benchmarks import peers
from kallen.events.writer import EventOutputFile, FileLayout
from kallen.runtime.dask_executor import open_dask_client

_REPEAT_COUNT, _BATCH_SIZE = 100, 8192
_PEAK_MEMORY_PROGRAM = (
    "from kallen.cli.main import main; main(); print(open('/proc/self/status').read().split('VmHWM:')[1].split()[0])"
)
"""The child prints its peak memory, because the value from `wait4` would include that of the parent."""


def measure_writers(events, directory):
    """Yield the file name, CPU seconds per event and bytes per event for each output format."""
    contents = FileLayout(events.run, _REPEAT_COUNT * len(events), int(events.particle_counts.max()))
    for name in ("a.lhe", "a.lhe.gz", "a.h5", "a.hepmc.gz"):
        output = EventOutputFile(directory / name, force=True)
        output.write_batches(contents._replace(event_count=len(events)), [events])
        start = time.process_time()
        output.write_batches(contents, [events] * _REPEAT_COUNT)
        yield (
            name,
            (time.process_time() - start) / contents.event_count,
            output.path.stat().st_size / contents.event_count,
        )
        output.path.unlink()


def measure_wall_seconds(trained, output, event_count, **options):
    """Return the wall seconds to generate `event_count` events: the minimum of two runs after a warm-up run."""
    kallen.generate(trained, events=20_000, output=output, force=True, **options)
    return min(
        kallen.generate(trained, events=event_count, output=output, force=True, seed=1, **options).seconds
        for _ in range(2)
    )


def main(card, directory):
    trained = directory / "run.kallen"
    kallen.train(card, events="3e6", output=trained, seed=1)
    rows = list(measure_writers(kallen.generate(trained, events=_BATCH_SIZE, seed=1).events, directory))
    for name, seconds, size in rows:
        text_rate = f", {1e-6 * rows[0][2] / seconds:.0f} MB of text/s" * (".lhe" in name)
        print(f"{name}: {1 / seconds:,.0f} events/s{text_rate}, {size:.0f} bytes per event")
    for event_count in ("1", "1e5", "1e7"):
        command_arguments = ["generate", trained, "--events", event_count, "--threads", 1, "--force"]
        usage = peers.measure_command([sys.executable, "-c", _PEAK_MEMORY_PROGRAM, *command_arguments], directory)
        megabytes = int(usage.output.split()[-1]) >> 10
        print(f"{event_count} events: {usage.wall_seconds:.2f} s, {megabytes} MB", flush=True)
    one_thread_seconds, two_thread_seconds = (
        measure_wall_seconds(trained, directory / "a.lhe.gz", 10**6, threads=count) for count in (1, 2)
    )
    print(
        f"threads: {one_thread_seconds:.2f} s, {two_thread_seconds:.2f} s, "
        f"ratio {one_thread_seconds / two_thread_seconds:.2f}"
    )
    seconds = []
    for count in (1, 2):
        with open_dask_client(count, None) as client:
            seconds.append(measure_wall_seconds(trained, directory / "a.lhe.gz", 10**6, client=client))
            start = time.process_time()
            kallen.generate(trained, events=10**6, output=directory / "a.lhe.gz", force=True, client=client)
            client_seconds, start = time.process_time() - start, time.process_time()
            client.gather(client.map(abs, range(2000)))
            task_seconds = (time.process_time() - start) / 2000
    print(f"workers: {seconds[0]:.2f} s, {seconds[1]:.2f} s, ratio {seconds[0] / seconds[1]:.2f}")
    print(f"client and scheduler: {client_seconds:.2f} CPU µs per event, {1e3 * task_seconds:.2f} ms per empty task")


if __name__ == "__main__":
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    with tempfile.TemporaryDirectory() as directory:
        main(sys.argv[1] if sys.argv[1:] else "cards/w_2j.toml", Path(directory))
