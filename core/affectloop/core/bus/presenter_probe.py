"""Detection of a presenter whose connection to the bus has closed.

This module covers the socket only. Acquisition's `PresenterReceiver` decides which presenter is admitted, and measures
how long it has been silent.
"""

from collections.abc import Callable
from dataclasses import dataclass

import zmq

_LINK_FAILURE_PROBE_COUNT = 8  # 2 s of heartbeats
_RECONNECTION_PROBE_COUNT = 4


@dataclass
class _PresenterConnection:
    peer: bytes
    # Counted since the last upload. Unlike elapsed time, a count of probes excludes a stall of this process.
    sent_probe_count: int = 0
    failed_probe_count: int = 0


class PresenterConnectionProbe:
    """Send probes to each presenter, since a ROUTER socket reports a closed connection only on sending.

    Use it from the thread that owns the socket.

    Parameters
    ----------
    send_probe
        Sends an empty frame to a ROUTER peer without blocking. Raises `zmq.ZMQError` if the peer is unreachable.
    is_loopback
        Whether the bus is bound to loopback, where no network failure can close a connection.
    """

    def __init__(self, send_probe: Callable[[bytes], None], is_loopback: bool) -> None:
        self._send_probe = send_probe
        self._is_loopback = is_loopback
        self._connections: dict[str, _PresenterConnection] = {}

    def register_upload(self, presenter_id: str, peer: bytes) -> None:
        """Record that `presenter_id` is connected as the ROUTER peer `peer`, and reset its probe counts."""
        self._connections[presenter_id] = _PresenterConnection(peer)

    def poll_disconnections(self) -> list[str]:
        """Probe each connection once. Call this with each heartbeat.

        Returns
        -------
        list of str
            The ids of the presenters whose process has ended. Each is returned once. A connection that a network
            failure may have closed is left out, because its presenter may still be running.
        """
        disconnected_ids = []
        for presenter_id, connection in list(self._connections.items()):
            self._probe_connection(connection)
            if connection.failed_probe_count < _RECONNECTION_PROBE_COUNT:
                continue
            del self._connections[presenter_id]
            # A killed process's connection closes at once. One that closes after a silence may have timed out.
            may_have_timed_out = connection.sent_probe_count > _LINK_FAILURE_PROBE_COUNT
            if self._is_loopback or not may_have_timed_out:
                disconnected_ids.append(presenter_id)
        return disconnected_ids

    def _probe_connection(self, connection: _PresenterConnection) -> None:
        try:
            self._send_probe(connection.peer)
        except zmq.Again:  # the peer's queue is full, so its connection is open
            connection.sent_probe_count += 1
        except zmq.ZMQError:
            connection.failed_probe_count += 1
        else:
            connection.sent_probe_count += 1
