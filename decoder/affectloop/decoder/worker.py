"""The main loop of the decoder process, which receives `Epoch` events from the bus and publishes `Valence` events."""

import contextlib
import math
import threading
import time

from affectloop.core import subscribe
from affectloop.core.bus.protocol import PublishRequest
from affectloop.core.bus.request_client import BusRequestClient
from affectloop.core.config.settings import Settings
from affectloop.core.events import Valence
from affectloop.decoder.model_file import ModelFile
from affectloop.decoder.online_decoder import OnlineDecoder

# If the supervisor exits, acquisition stops at the same time and publishes its open trials, which need an outcome.
_FINAL_TRIALS_TIMEOUT_S = 2.0
_RECEIVE_TIMEOUT_S = 0.2


def run_decoder_worker(settings: Settings, initial_model_bytes: bytes, stop: threading.Event) -> None:
    """Decode the current session from its first event until it ends.

    A restarted worker receives all events again, which rebuilds the model. The bus drops the duplicate outcomes.

    Parameters
    ----------
    settings
        The session's settings, which give the bus address, the keys and the model name.
    initial_model_bytes
        The content of the session's model file.
    stop
        Once it is set, the function returns after about `_FINAL_TRIALS_TIMEOUT_S` at most.
    """
    address = settings.bus.address
    keys_directory = settings.access.keys
    with (
        contextlib.closing(BusRequestClient(address, keys_directory)) as request_client,
        subscribe("session", "epoch", "viewing", address=address, keys=keys_directory) as subscription,
    ):

        def publish_outcome(outcome: Valence) -> None:
            request_client.send_with_retry(PublishRequest(outcome), stop)

        initial_model = ModelFile.from_bytes(initial_model_bytes, "The initial model")
        decoder = OnlineDecoder(settings.decoder.model, initial_model, publish_outcome)
        deadline = math.inf
        while not subscription.finished and time.monotonic() < deadline:
            if stop.is_set():
                deadline = min(deadline, time.monotonic() + _FINAL_TRIALS_TIMEOUT_S)
            event = subscription.receive(_RECEIVE_TIMEOUT_S)
            if event:
                decoder.handle_event(event)
