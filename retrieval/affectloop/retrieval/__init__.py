"""Image retrieval: saliency, image features, the library, search and recommendation.

`__init__.pyi` declares the interface that `affectloop.console` imports. Each name is loaded at its first use, which
keeps the start-up of a command short.
"""

import os

import lazy_loader

# ONNX Runtime and huggingface_hub send telemetry unless these variables are set before they are imported.
os.environ.update(ORT_DISABLE_TELEMETRY="1", HF_HUB_DISABLE_TELEMETRY="1")

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
