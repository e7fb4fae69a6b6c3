"""Running calls in parallel processes on this machine."""

import os
from collections.abc import Callable, Iterable
from typing import Any

import joblib


def map_in_processes[ResultT](
    function: Callable[..., ResultT], arguments: Iterable[tuple[Any, ...]], job_count: int
) -> list[ResultT]:
    """Call `function` with each tuple of `arguments` in `job_count` processes, and return the results in order.

    If `job_count` is 1, the calls run in the current process.
    """
    # Without `max_nbytes`, joblib never creates its temporary directory, but it still fails if that path is not ASCII.
    # On Windows, the default path contains the user's name, which may be non-ASCII.
    parallel = joblib.Parallel(job_count, max_nbytes=None, temp_folder=os.sep)
    return list(parallel(joblib.delayed(function)(*call_arguments) for call_arguments in arguments))
