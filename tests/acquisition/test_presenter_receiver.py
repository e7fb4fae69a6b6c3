"""The presenter's uploads, written by a real XDF recorder and read back."""

import io
import itertools

import numpy as np
import pytest
import pyxdf

from affectloop.acquisition import presenter_receiver
from affectloop.acquisition.formats.xdf.reader import parse_session_xdf
from affectloop.acquisition.formats.xdf.recorder import XdfRecorder
from affectloop.acquisition.presenter_receiver import PresenterReceiver, count_uploaded_samples
from affectloop.acquisition.records import ClockOffset, Samples
from affectloop.core.bus.presenter_protocol import GazeBatch, GazeFormat, MarkerBatch, Upload

GAZE = np.array([[index, 100 + index, np.nan if index == 2 else 200] for index in range(10)])


class RecordingReceiver:
    """A `PresenterReceiver` with an in-memory recording, from which `restart_receiver` restores it."""

    def __init__(self):
        self.content = bytearray()
        self.exit_count = 0
        self._stream_ids = itertools.count(1)
        self.restart_receiver()

    def restart_receiver(self):
        sample_counts = count_uploaded_samples(self.read_records())
        self.recorder = XdfRecorder(self.content.extend, has_header=bool(self.content))
        self.receiver = PresenterReceiver(
            "session",
            "OxySoft",
            self._stream_ids.__next__,
            lambda record, arrival_time: self.recorder.write(record),
            self._count_exit,
            sample_counts,
        )
        self._receiver_id = None

    def send_upload(self, presenter_id="first", **fields):
        """Send an upload with `fields`, after the first exchange that gives a presenter the receiver's id."""
        if not self._receiver_id:
            self._receiver_id = self.receiver.handle_upload(Upload("session", presenter_id, "PC", 0.0)).receiver_id
        fields.setdefault("receiver_id", self._receiver_id)
        return self.receiver.handle_upload(Upload("session", presenter_id, "STIMULUS <PC>", 0.0, **fields))

    def read_records(self):
        records, _ = parse_session_xdf(bytes(self.content))
        return records

    def read_timestamps(self):
        timestamps = []
        for record in self.read_records():
            if isinstance(record, Samples):
                timestamps.extend(record.timestamps)
        return timestamps

    def _count_exit(self):
        self.exit_count += 1


@pytest.fixture
def recording_receiver():
    return RecordingReceiver()


def make_batch(role, start_index, stop_index):
    """Return the `Upload` field with a batch of `role`. Each sample's timestamp equals its index."""
    if role == "markers":
        samples = [(float(index), f"Tür {index}") for index in range(start_index, stop_index)]
        return {"markers": MarkerBatch(start_index, samples)}
    return {"gaze": GazeBatch(start_index, GazeFormat(500, (1920, 1080)), GAZE[start_index:stop_index].tobytes())}


@pytest.mark.parametrize("role", ["markers", "gaze"])
@pytest.mark.parametrize("should_restart", [False, True])
def test_repeated_samples_are_recorded_once(recording_receiver, role, should_restart):
    for start_index, stop_index in [(0, 3), (0, 3), (0, 5), (2, 4), (4, 8)]:
        receipt = recording_receiver.send_upload(**make_batch(role, start_index, stop_index))
        if should_restart:
            recording_receiver.restart_receiver()
    assert recording_receiver.read_timestamps() == list(range(8))
    assert receipt.marker_count == (8 if role == "markers" else 0)
    assert receipt.gaze_count == (8 if role == "gaze" else 0)


def test_sample_count_survives_restart_after_lost_samples(recording_receiver):
    recording_receiver.send_upload(**make_batch("gaze", 0, 2))
    recording_receiver.send_upload(**make_batch("gaze", 5, 7))
    recording_receiver.restart_receiver()
    assert recording_receiver.send_upload(**make_batch("gaze", 5, 8)).gaze_count == 8
    assert recording_receiver.read_timestamps() == [0, 1, 5, 6, 7]


def test_samples_with_clock_offset_of_other_receiver_are_ignored(recording_receiver):
    assert recording_receiver.send_upload(receiver_id="earlier", **make_batch("markers", 0, 1)).marker_count == 0
    assert recording_receiver.read_records() == []


def test_samples_are_not_confirmed_if_recording_fails(recording_receiver):
    recording_receiver.send_upload()
    recording_receiver.recorder = None
    assert recording_receiver.send_upload(**make_batch("markers", 0, 1)) is None
    assert isinstance(recording_receiver.receiver.failure, AttributeError)


def test_changed_clock_offset_is_recorded_before_its_samples(recording_receiver):
    for index, offset_s in enumerate([70.0, 70.0001, 370.0]):
        recording_receiver.send_upload(clock_offset_s=offset_s, **make_batch("markers", index, index + 1))
    records = recording_receiver.read_records()[1:]
    values = [record.offset_s if isinstance(record, ClockOffset) else record.timestamps.item() for record in records]
    assert values == [70, 0, 1, 370, 2]


def test_pyxdf_reads_both_streams_on_acquisitions_clock(recording_receiver):
    recording_receiver.send_upload(clock_offset_s=70.0, **make_batch("markers", 0, 2), **make_batch("gaze", 0, 4))
    recording_receiver.recorder.close()
    (markers, gaze), _ = pyxdf.load_xdf(io.BytesIO(recording_receiver.content), dejitter_timestamps=False)
    assert markers["info"]["name"] == ["OxySoft stimulus"]
    assert markers["info"]["hostname"] == ["STIMULUS <PC>"]
    assert markers["time_series"] == [["Tür 0"], ["Tür 1"]]
    assert gaze["info"]["name"] == ["OxySoft stimulus gaze"]
    assert float(gaze["info"]["nominal_srate"][0]) == 500
    np.testing.assert_array_equal(gaze["time_series"], GAZE[:4, 1:])
    np.testing.assert_allclose(gaze["time_stamps"], [70, 71, 72, 73])


def test_second_presenter_replaces_only_silent_presenter(recording_receiver, monkeypatch):
    recording_receiver.send_upload(**make_batch("markers", 0, 1))
    monkeypatch.setattr(presenter_receiver, "PRESENTER_REPLACEMENT_TIMEOUT_S", 1000)
    assert recording_receiver.send_upload("second", **make_batch("markers", 0, 2)).status == "busy"
    recording_receiver.receiver.handle_disconnection("second")
    assert recording_receiver.read_timestamps() == [0]
    assert recording_receiver.exit_count == 0
    monkeypatch.setattr(presenter_receiver, "PRESENTER_REPLACEMENT_TIMEOUT_S", 0)
    assert recording_receiver.send_upload("second", **make_batch("markers", 0, 2)).status == "accepted"
    assert recording_receiver.read_timestamps() == [0, 0, 1]
    assert recording_receiver.exit_count == 1


def test_presenter_exit_is_reported_once(recording_receiver):
    recording_receiver.send_upload(**make_batch("markers", 0, 1))
    for _ in range(2):  # the first receipt may have come too late
        assert recording_receiver.send_upload(is_last=True).status == "closed"
    recording_receiver.receiver.handle_disconnection("first")
    assert recording_receiver.exit_count == 1
