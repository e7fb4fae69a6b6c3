"""The code that the parts of affectloop share. An app needs only `subscribe`."""

from affectloop.core.bus.subscriber import subscribe
from affectloop.core.errors import AffectloopError

__all__ = ["AffectloopError", "subscribe"]
