"""Running chunks of work on threads, with results in the order of the chunks."""

import os
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Protocol

from kallen.utils.validation import validate_integer


class RemoteExecutor(Protocol):
    """An executor with other processes, used instead of a thread count."""

    def map[Chunk, Result](
        self, task: Callable[[Chunk], Result], chunks: Iterable[Chunk]
    ) -> Generator[Result, None, None]: ...


def resolve_thread_count(requested_count: int | None) -> int:
    """Validate `requested_count`. The default is all the cores that this process may use."""
    if requested_count is not None:
        return validate_integer("threads", requested_count, 1, 1024)
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def map_in_order[Chunk, Result](
    task: Callable[[Chunk], Result], chunks: Iterable[Chunk], workers: int | RemoteExecutor
) -> Generator[Result, None, None]:
    """`map` with a bounded look-ahead, so that `chunks` may be infinite and memory use is constant."""
    if not isinstance(workers, int):
        yield from workers.map(task, chunks)
        return
    if workers == 1:
        yield from map(task, chunks)
        return
    pool = ThreadPoolExecutor(workers)
    pending: deque[Future[Result]] = deque()
    try:
        for chunk in chunks:
            pending.append(pool.submit(task, chunk))
            if len(pending) > 2 * workers:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)
