"""Running batch work on a Dask cluster. Dask sends pickles, so use it on a trusted network only."""

import contextlib
import logging
import os
import socket
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import CancelledError
from importlib.metadata import version
from pathlib import Path
from typing import Any

from affectloop.core.errors import ClusterError

LOCAL_CLUSTER_ADDRESS = "local"
_CONNECT_TIMEOUT_S = 10
_MAX_TASKS_PER_THREAD = 4


class DaskCluster:
    """A connection to a Dask cluster. Create it with `open_cluster`.

    Attributes
    ----------
    thread_count
        The total number of threads of all workers.
    """

    def __init__(self, client: Any) -> None:
        self._client = client
        self.thread_count: int = sum(client.nthreads().values())

    def map_tasks[ResultT](
        self, function: Callable[..., ResultT], arguments: Iterable[tuple[Any, ...]]
    ) -> Generator[ResultT]:
        """Call `function` on the cluster with each tuple of `arguments`, and yield the results in order.

        The number of pending tasks is limited, so memory use does not grow with the number of tasks.
        """
        futures: deque[Any] = deque()
        for task_arguments in arguments:
            future = self._client.submit(function, *task_arguments, pure=False)
            futures.append(future)
            if len(futures) > _MAX_TASKS_PER_THREAD * self.thread_count:
                yield futures.popleft().result()
        while futures:
            yield futures.popleft().result()

    def run_on_all_workers[ResultT](self, function: Callable[..., ResultT], *arguments: object) -> dict[str, ResultT]:
        """Call `function` with `arguments` once on each worker, and return the results by worker address."""
        return dict(self._client.run(function, *arguments))

    def require_readable_paths(self, *paths: Path) -> None:
        """Raise `ClusterError` unless every worker can read all `paths`.

        Call this before any work, so that a file which is not mounted on a worker is not reported as corrupt.
        """
        unreadable_paths_by_worker = self.run_on_all_workers(_list_unreadable_paths, paths)
        for worker_address, unreadable_paths in unreadable_paths_by_worker.items():
            if unreadable_paths:
                raise ClusterError(
                    f"The Dask worker at {worker_address} cannot read {unreadable_paths[0]}. "
                    "Mount it at that path on every worker."
                )


def _list_unreadable_paths(paths: Iterable[Path]) -> list[Path]:
    return [path for path in paths if not os.access(path, os.R_OK)]


@contextlib.contextmanager
def open_cluster(address: str | None) -> Iterator[DaskCluster | None]:
    """Connect to a Dask cluster for the duration of a `with` block.

    Parameters
    ----------
    address
        A scheduler's address, "local" to start a cluster on this machine, or None for no cluster.

    Yields
    ------
    DaskCluster or None
        None if `address` is None.

    Raises
    ------
    ClusterError
        If Dask is not installed, the scheduler is unreachable or has no workers, a worker has another version of
        affectloop, or the cluster fails within the block.
    """
    if address is None:
        yield None
        return
    try:
        from distributed import Client, KilledWorker, LocalCluster
        from distributed.comm import CommClosedError, get_address_host_port
    except ImportError as error:
        raise ClusterError(
            "--cluster needs Dask. Run `python start.py install cluster` in affectloop's directory."
        ) from error
    with contextlib.ExitStack() as cleanup:
        scheduler = address
        if address == LOCAL_CLUSTER_ADDRESS:
            options = {"threads_per_worker": 1, "silence_logs": logging.CRITICAL}
            scheduler = cleanup.enter_context(LocalCluster(host="127.0.0.1", dashboard_address=None, **options))
        try:
            if address != LOCAL_CLUSTER_ADDRESS:
                # Dask retries a refused connection until the timeout, and hangs on closing after an invalid address.
                socket.create_connection(get_address_host_port(address), _CONNECT_TIMEOUT_S).close()
            client = cleanup.enter_context(Client(scheduler, timeout=_CONNECT_TIMEOUT_S, set_as_default=False))
        except (OSError, ValueError) as error:
            raise ClusterError(
                f'No Dask scheduler answers at "{address}". Give the address that `dask scheduler` prints, such as '
                f"tcp://192.168.77.30:8786, or {LOCAL_CLUSTER_ADDRESS}."
            ) from error
        try:
            cluster = DaskCluster(client)
            _check_worker_versions(cluster, address)
            yield cluster
        except (KilledWorker, CancelledError, CommClosedError) as error:
            raise ClusterError(
                f"The Dask cluster at {address} lost the work ({type(error).__name__}). See its logs, and run the "
                "command again."
            ) from error


def _check_worker_versions(cluster: DaskCluster, address: str) -> None:
    """Require workers that all have this version of affectloop. Another one could silently change the results."""
    local_version = version("affectloop")
    try:
        worker_versions = set(cluster.run_on_all_workers(version, "affectloop").values())
    except ImportError:
        worker_versions = {"none"}
    if not worker_versions:
        raise ClusterError(f"The Dask scheduler at {address} has no workers. Start some with `dask worker {address}`.")
    mismatched_versions = worker_versions - {local_version}
    if mismatched_versions:
        raise ClusterError(
            f"A Dask worker at {address} has affectloop version {min(mismatched_versions)}. "
            f"Install {local_version} on each."
        )
