"""An executor that maps a function over chunks on Dask workers, and yields the results in order."""

import io
import itertools
import logging
import pickle
import signal
import threading
import time
import uuid
import warnings
from collections import Counter, OrderedDict, deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import CancelledError
from contextlib import ExitStack, contextmanager
from typing import Any

from kallen import __version__
from kallen.utils.errors import InputError, import_optional_dependency
from kallen.utils.validation import validate_integer

_TARGET_TASK_SECONDS = 0.25
"""Chunks are grouped into tasks of this duration, to amortise the scheduler's overhead of about 1 ms a task."""
_MIN_TASKS_PER_THREAD = 4
_BACKLOG_OVER_TARGET = 2
"""Maximum queued work for each thread, over Dask's target duration. An adaptive cluster grows by this factor."""
_MAX_CHUNKS_PER_TASK, _MAX_CACHED_OBJECTS = 64, 4
_worker_cache: OrderedDict[str, Any] = OrderedDict()
_worker_cache_lock = threading.RLock()


class DaskExecutor:
    """Runs functions on the workers of the Dask `client`.

    All data is sent as tasks and never scattered, so the scheduler can recompute whatever a dead worker held.
    """

    def __init__(self, client: Any) -> None:
        if not all(hasattr(client, name) for name in ("submit", "nthreads")):
            raise InputError(f"client must be a dask.distributed.Client, not {client!r:.200}")
        self._client, self._thread_snapshot = client, (-float("inf"), list[str]())
        if not self._get_thread_addresses():
            logging.getLogger("kallen").warning("The scheduler has no workers yet. Waiting for them.")
        self.share_objects([])

    @property
    def thread_count(self) -> int:
        """The current number of worker threads, at least 1."""
        return len(self._get_thread_addresses()) or 1

    def _get_thread_addresses(self) -> list[str]:
        """Return the worker address of each thread. The list is refreshed after two seconds."""
        if time.monotonic() > self._thread_snapshot[0] + 2:
            self._thread_snapshot = time.monotonic(), list(Counter(self._client.nthreads()).elements())
        return self._thread_snapshot[1]

    def share_objects(self, shared_objects: Sequence[object]) -> None:
        """Send the large, immutable `shared_objects` once, instead of with each function that refers to them."""
        self._shared_objects, self._shared_indices = shared_objects, {}
        self._shared_payload = self._submit_payload(shared_objects)
        self._shared_indices = {id(obj): index for index, obj in enumerate(shared_objects)}

    def map[Chunk, Result](
        self, function: Callable[[Chunk], Result], chunks: Iterable[Chunk]
    ) -> Generator[Result, None, None]:
        """Yield `function(chunk)` in the order of `chunks`, which may be endless.

        The number of submitted tasks rises while the workers are the bottleneck, until `cluster.adapt()` sees more
        work than its target duration. It falls while the consumer is the bottleneck, so that results do not pile up.
        """
        import dask

        target_seconds = dask.utils.parse_timedelta(dask.config.get("distributed.adaptive.target-duration"))
        function_payload, chunk_iterator, futures, chunks_per_task = (
            self._submit_payload(function),
            iter(chunks),
            deque[Any](),
            1,
        )
        task_indices, queue_limit = itertools.count(), _MIN_TASKS_PER_THREAD * self.thread_count
        try:
            while True:
                while len(futures) < queue_limit and (
                    task_chunks := list(itertools.islice(chunk_iterator, chunks_per_task))
                ):
                    arguments = __version__, *self._shared_payload, *function_payload, pickle.dumps(task_chunks)
                    # Without a placement, the scheduler queues all tasks on the worker that holds their inputs.
                    addresses, task_index = self._get_thread_addresses(), next(task_indices)
                    placement = (
                        {"workers": [addresses[task_index % len(addresses)]], "allow_other_workers": True}
                        if addresses
                        else {}
                    )
                    futures.append(
                        self._client.submit(_run_task, *arguments, pure=False, priority=-task_index, **placement)
                    )
                if not futures:
                    return
                seconds, results = _wait_for_result(futures.popleft())
                chunks_per_task = max(
                    min(
                        int(_TARGET_TASK_SECONDS * len(results) / (seconds or 1e-9)),
                        chunks_per_task + 1,
                        _MAX_CHUNKS_PER_TASK,
                    ),
                    1,
                )
                min_tasks = _MIN_TASKS_PER_THREAD * self.thread_count
                max_tasks = (
                    self.thread_count * _BACKLOG_OVER_TARGET * target_seconds / max(seconds, _TARGET_TASK_SECONDS / 4)
                )
                is_consumer_behind = all(future.done() for future in itertools.islice(futures, 2 * self.thread_count))
                queue_limit = max(min_tasks, min(queue_limit + (-1 if is_consumer_behind else 2), int(max_tasks)))
                yield from results
        finally:
            futures.clear()  # Dask cancels a task whose future is released.

    def _submit_payload(self, obj: object) -> tuple[str, Any]:
        """Pickle `obj` into the result of a task. Return a cache key for it, and the task's future."""
        import cloudpickle

        class SharedObjectPickler(cloudpickle.Pickler):
            persistent_id = staticmethod(lambda candidate: self._shared_indices.get(id(candidate)))

        try:
            SharedObjectPickler(payload := io.BytesIO()).dump(obj)
        except (pickle.PicklingError, TypeError, ValueError) as error:
            raise InputError(f"a function cannot be sent to the workers ({error}): make it picklable") from None
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Sending large graph")
            return uuid.uuid4().hex, self._client.submit(bytes, payload.getvalue(), pure=False)


def _wait_for_result(future: Any) -> Any:
    """Return the result of `future`. Dask's errors get a hint; those of a user's function propagate unchanged."""
    from distributed import KilledWorker

    try:
        return future.result()
    except CancelledError:
        raise ConnectionError("the scheduler disconnected or cancelled a task: check it, and run again") from None
    except KilledWorker:
        raise ChildProcessError(
            "one task has killed several workers: see their logs, or give them more memory"
        ) from None
    except RuntimeError as error:
        if "deserialization of the task graph" not in str(error):
            raise
        raise InputError("the scheduler cannot read Kallen's tasks: install the same Kallen and Dask there") from error


def _run_task(
    version: str, shared_key: str, shared_payload: bytes, function_key: str, function_payload: bytes, chunks: bytes
) -> tuple[float, list[Any]]:
    """On a worker, apply the pickled function to the pickled `chunks`. Return the elapsed seconds and the results."""
    if version != __version__:
        raise InputError(f"a worker has Kallen {__version__}, and the client {version}: install the same on both")
    function = _load_cached(function_key, function_payload, _load_cached(shared_key, shared_payload, ()))
    start = time.perf_counter()
    results = list(map(function, pickle.loads(chunks)))
    return time.perf_counter() - start, results


def _load_cached(key: str, payload: bytes, shared_objects: Sequence[object]) -> Any:
    """Unpickle `payload` once for each `key`, with its references to `shared_objects` resolved."""

    class SharedObjectUnpickler(pickle.Unpickler):
        persistent_load = staticmethod(shared_objects.__getitem__)

    with _worker_cache_lock:
        if key not in _worker_cache:
            _worker_cache[key] = SharedObjectUnpickler(io.BytesIO(payload)).load()
        _worker_cache.move_to_end(key)
        if len(_worker_cache) > _MAX_CACHED_OBJECTS:
            _worker_cache.popitem(last=False)
        return _worker_cache[key]


@contextmanager
def open_dask_client(workers: int | None, scheduler: str | None) -> Iterator[Any]:
    """Yield a client of `workers` new local processes, or of the address `scheduler`. Yield None without either."""
    if workers is None and scheduler is None:
        yield None
        return
    if workers is not None and scheduler is not None:
        raise InputError(
            f"workers={workers} (--workers) starts a cluster, and scheduler={scheduler!r} (--scheduler) "
            "connects to one: remove one of them"
        )
    distributed = import_optional_dependency("distributed", "dask")
    with ExitStack() as stack:
        address: Any = scheduler
        if workers is not None:
            worker_count = validate_integer("workers", workers, 1, 1024)
            options: dict[str, Any] = {"host": "127.0.0.1", "memory_limit": 0, "silence_logs": 50}
            # Even without a dashboard the scheduler binds the port 8787, and warns if it is in use.
            options |= {"dashboard_address": "127.0.0.1:0", "scheduler_kwargs": {"dashboard": False}}
            # Dask's default makes malloc return every freed array to the system, which costs a fifth of the time.
            allocator_config = {"distributed.nanny.pre-spawn-environ.MALLOC_TRIM_THRESHOLD_": None}
            stack.enter_context(import_optional_dependency("dask", "dask").config.set(allocator_config))
            address = stack.enter_context(
                distributed.LocalCluster(n_workers=worker_count, threads_per_worker=1, **options)
            )
        try:
            client = stack.enter_context(distributed.Client(address, set_as_default=False))
        except (OSError, ValueError) as error:
            raise InputError(f"cannot reach the scheduler '{scheduler}' ({error}): check its address") from None
        if workers is not None:
            client.run(_ignore_sigint)
        yield client


def _ignore_sigint() -> None:
    """Ignore Ctrl-C on a local worker, which would print a traceback. The client shuts the worker down."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
