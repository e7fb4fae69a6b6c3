"""The ZeroMQ event bus: its server and journal, and the clients that subscribe to it or send it requests."""
