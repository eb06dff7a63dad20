"""The resources of a run, as opposed to the problem that it solves."""

from dataclasses import dataclass

from kallen.runtime.device import CPU, Device
from kallen.runtime.executor import RemoteExecutor
from kallen.serialization.checkpoint import Checkpoint
from kallen.utils.progress import ProgressCallback, ignore_progress


@dataclass(frozen=True)
class ExecutionContext:
    """Threads, progress callback, checkpoint and device of a run. Only `device` can affect its results.

    The other fields belong to this process, so a task for Dask workers must capture `device` alone.
    """

    threads: int | RemoteExecutor = 1
    progress: ProgressCallback = ignore_progress
    checkpoint: Checkpoint = Checkpoint()
    device: Device = CPU

    @property
    def chunk_threads(self) -> int | RemoteExecutor:
        """The threads or workers that evaluate chunks. One chunk fills a GPU, so a GPU gets one thread."""
        return self.threads if self.device is CPU or not isinstance(self.threads, int) else 1

    def detach(self) -> "ExecutionContext":
        """Return a context that stays valid after the run's workers, progress bars and checkpoint are closed."""
        return ExecutionContext(self.threads if isinstance(self.threads, int) else 1, device=self.device)


SERIAL_CONTEXT = ExecutionContext()
"""One CPU thread, without progress reports or checkpoints."""
