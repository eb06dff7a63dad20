"""Time reading LHE into arrays against pylhe, each in a new process: python -m benchmarks.reading FILE ..."""

import sys
import tempfile
from pathlib import Path

from benchmarks.peers import measure_command

READER_SETUP_CODE = {
    "Kallen": "import kallen; read = kallen.read_events",
    "pylhe": "import pylhe; read = lambda path: pylhe.to_awkward(pylhe.LHEFile.fromfile(path).events)",
}
TIMING_PROGRAM = (
    "import sys, time; {}; start = time.process_time(); print(len(read(sys.argv[1])), time.process_time() - start)"
)

if __name__ == "__main__":
    print("| File | Events | Program | Reading, s | With start-up, s | MB |\n" + "|---" * 6 + "|")
    for path in map(Path, sys.argv[1:]):
        for name, program in READER_SETUP_CODE.items():
            with tempfile.TemporaryDirectory() as directory:
                usage = measure_command(
                    [sys.executable, "-c", TIMING_PROGRAM.format(program), path.resolve()], directory
                )
            event_count, seconds = map(float, usage.output.split())
            cells = f"{seconds:.2f} | {usage.cpu_seconds:.2f} | {usage.peak_megabytes:.0f}"
            print(f"| {path.name} | {event_count:,.0f} | {name} | {cells} |", flush=True)
