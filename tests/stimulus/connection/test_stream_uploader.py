import contextlib

import msgspec
import pylsl
import zmq

from affectloop.core.bus.address import parse_endpoints
from affectloop.core.bus.presenter_protocol import Upload, UploadReceipt
from affectloop.stimulus.connection import stream_uploader

CLOCK_OFFSET_S = 70.0
STALLED_UPLOAD_COUNT = 20


def test_uploads_delayed_by_stalled_acquisition_do_not_set_clock_offset(address, monkeypatch):
    def receive_upload():
        peer, payload = router.recv_multipart()
        return peer, msgspec.json.decode(payload, type=Upload)

    def send_receipt(peer, upload):
        now = pylsl.local_clock() + CLOCK_OFFSET_S
        receipt = UploadReceipt("accepted", upload.sent_at, receiver_id="id", received_at=now, replied_at=now)
        router.send_multipart([peer, msgspec.json.encode(receipt)])

    monkeypatch.setattr(stream_uploader, "_REPLY_TIMEOUT_S", 0.02)
    with zmq.Context() as context, context.socket(zmq.ROUTER) as router:
        router.rcvtimeo = 60_000
        router.linger = 0
        router.bind(parse_endpoints(address)[1])
        with contextlib.closing(stream_uploader.StreamUploader(address, None, "session")) as uploader:
            uploader.add_marker("onset", 1.0)
            stalled_uploads = [receive_upload() for _ in range(STALLED_UPLOAD_COUNT)]
            monkeypatch.undo()
            for peer, upload in stalled_uploads:
                send_receipt(peer, upload)
            fresh_exchange_count = 0
            peer, upload = receive_upload()
            while not upload.markers:
                send_receipt(peer, upload)
                fresh_exchange_count += 1
                peer, upload = receive_upload()
    assert fresh_exchange_count >= 15
    assert abs(upload.clock_offset_s - CLOCK_OFFSET_S) < 0.02
