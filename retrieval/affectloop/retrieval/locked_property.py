"""A thread-safe cached property, for networks and indices that are loaded at their first use."""

import functools
import threading
from collections.abc import Callable
from typing import Any


def locked_cached_property[ValueT](compute_value: Callable[[Any], ValueT]) -> functools.cached_property[ValueT]:
    """Decorate the method `compute_value` like `functools.cached_property`, but call it at most once per instance.

    Without the lock, concurrent threads would each compute a value and replace the one in use. The lock is shared by
    all instances, and is not acquired once the value is cached.
    """
    lock = threading.Lock()

    @functools.wraps(compute_value)
    def get_or_compute(instance: object) -> ValueT:
        with lock:
            attributes = vars(instance)
            if compute_value.__name__ not in attributes:
                attributes[compute_value.__name__] = compute_value(instance)
            value: ValueT = attributes[compute_value.__name__]
            return value

    return functools.cached_property(get_or_compute)
