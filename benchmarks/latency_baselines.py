"""The baselines of the sample latency. Each forwards an LSL stream to ZeroMQ until its standard input closes."""

import os
import sys
import threading
import time

import zmq


def open_filtered_stream(stream_name, channel_indices):
    from mne_lsl.stream import StreamLSL

    stream = StreamLSL(bufsize=20, name=stream_name).connect(acquisition_delay=0.001, timeout=20)
    return stream.pick(channel_indices).filter(0.01, 0.1, picks="all")


def run_mne_lsl_polling(stream_name, socket, channel_indices):
    """Poll for new samples every millisecond, as mne-lsl's documentation reads a stream."""
    stream = open_filtered_stream(stream_name, channel_indices)
    while True:
        new_sample_count = stream.n_new_samples
        if new_sample_count:
            values, _ = stream.get_data(new_sample_count / stream.info["sfreq"])
            socket.send_multipart([b"signal", values.tobytes()])
        time.sleep(0.001)


def run_mne_lsl_callback(stream_name, socket, channel_indices):
    """Send from mne-lsl's acquisition thread, which is its fastest path."""

    def publish_chunk(data, timestamps, info):
        socket.send_multipart([b"signal", data.tobytes()])
        return data, timestamps

    open_filtered_stream(stream_name, channel_indices).add_callback(publish_chunk)
    threading.Event().wait()


def run_relay(stream_name, socket, channel_indices):
    """Forward samples without processing, which is the lower bound for LSL and ZeroMQ in Python."""
    import pylsl

    stream_infos = pylsl.resolve_byprop("name", stream_name, timeout=20)
    inlet = pylsl.StreamInlet(stream_infos[0], as_numpy=True)
    while True:
        values, _ = inlet.pull_sample()
        socket.send_multipart([b"signal", values[channel_indices].tobytes()])


BASELINES = {"relay": run_relay, "mne-lsl": run_mne_lsl_polling, "mne-lsl from a callback": run_mne_lsl_callback}


def main():
    baseline_name, stream_name, address, *channel_arguments = sys.argv[1:]
    channel_indices = [int(argument) for argument in channel_arguments]
    socket = zmq.Context().socket(zmq.PUB)
    socket.bind(address)
    thread = threading.Thread(target=BASELINES[baseline_name], args=(stream_name, socket, channel_indices), daemon=True)
    thread.start()
    sys.stdin.read()
    os._exit(0)  # a normal exit would wait forever for the libraries' threads


if __name__ == "__main__":
    main()
