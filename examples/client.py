"""Print each trial's valence with affectloop's own client.

Usage: python client.py [ADDRESS]
"""

import sys

from affectloop.core import subscribe

address = sys.argv[1] if len(sys.argv) > 1 else "tcp://127.0.0.1:5640"
for event in subscribe("valence", address=address):
    print(event.trial, event.p_positive, flush=True)
