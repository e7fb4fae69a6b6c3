"""Decoding: from a trial's features to the probability that its image had positive valence.

`__init__.pyi` declares the interface that `affectloop.console` imports. Each name is loaded at its first use, which
keeps the start-up of a command short.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
