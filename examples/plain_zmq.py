"""Print each trial's valence with pyzmq alone, without losing an event.

Usage: python plain_zmq.py [ADDRESS]
"""

import json
import sys

import zmq

address = sys.argv[1] if len(sys.argv) > 1 else "tcp://127.0.0.1:5640"
host, _, port = address.rpartition(":")
with zmq.Context() as context, context.socket(zmq.DEALER) as socket:
    socket.linger = 0
    socket.connect(f"{host}:{int(port) + 1}")  # the journal is at the next port
    session = None
    seq = 0
    has_ended = False
    while not has_ended:
        socket.send_json({"type": "Follow", "topics": ["valence"], "session": session, "after": seq})
        while not has_ended and socket.poll(1000):  # after a second of silence, repeat the request
            header, *events = map(json.loads, socket.recv_multipart())
            if session not in (None, header["session"]):
                sys.exit("The bus now serves another session.")
            for event in events:
                if event["seq"] > seq:
                    print(event["trial"], event["p_positive"], flush=True)
            session = header["session"]
            seq = max(seq, header["seq"])
            has_ended = header["ended"]
