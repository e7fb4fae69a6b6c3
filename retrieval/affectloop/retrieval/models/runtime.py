"""Run ONNX models on the CPU or on CUDA, and choose between the two.

ONNX Runtime lists the CUDA provider even where its libraries cannot load, so CUDA is detected by running a model.
"""

import contextlib
import functools
import io
from pathlib import Path
from typing import Any, Literal

import numpy as np
import onnxruntime

from affectloop.core.config.settings import Device
from affectloop.core.errors import ModelError

Provider = Literal["cuda", "cpu"]
_CUDA_PROVIDER = "CUDAExecutionProvider"
_CPU_PROVIDER = "CPUExecutionProvider"
_FATAL_LOG_LEVEL = 4
SHIPPED_DIRECTORY = Path(__file__).parents[1] / "shipped"


class OnnxNetwork:
    """A loaded ONNX model. Several threads may call `run` concurrently.

    Parameters
    ----------
    path
        The model file.
    provider
        The device to run on.
    thread_count
        The number of CPU threads for one call of `run`. 0 uses every core.

    Attributes
    ----------
    input_shapes
        The shape of each input by name. A dynamic dimension is a string.
    output_names
        The names of the outputs, in the model's order.
    metadata
        The model's custom metadata.

    Raises
    ------
    ModelError
        If the file cannot be loaded on `provider`.
    """

    def __init__(self, path: Path, provider: Provider, thread_count: int = 0) -> None:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = thread_count
        options.log_severity_level = _FATAL_LOG_LEVEL
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")  # spinning would starve acquisition
        # TF32 has only three significant digits, and features from a GPU must match those from a CPU.
        providers = [(_CUDA_PROVIDER, {"use_tf32": 0}), _CPU_PROVIDER] if provider == "cuda" else [_CPU_PROVIDER]
        try:
            self._session = onnxruntime.InferenceSession(path, options, providers, enable_fallback=False)
        except Exception as error:  # ONNX Runtime's errors have no common base class
            raise ModelError(f"Cannot load the model {path} ({error}). Delete it or name another.") from error
        self.provider: Provider = "cuda" if _CUDA_PROVIDER in self._session.get_providers() else "cpu"
        if self.provider != provider:
            raise ModelError(f'CUDA did not load for {path}. Set retrieval.device to "cpu".')
        self._file_name = path.name
        self.input_shapes: dict[str, list[Any]] = {tensor.name: tensor.shape for tensor in self._session.get_inputs()}
        self.output_names: list[str] = [tensor.name for tensor in self._session.get_outputs()]
        self.metadata: dict[str, str] = self._session.get_modelmeta().custom_metadata_map

    def run(self, inputs: dict[str, Any]) -> dict[str, Any]:
        """Return the model's outputs for `inputs`, both by name, or raise a `ModelError`. Extra inputs are ignored."""
        model_inputs = {key: inputs[key] for key in self.input_shapes}
        try:
            outputs = self._session.run(None, model_inputs)
        except Exception as error:
            single_line_cause = " ".join(str(error).split())
            message = f"The model {self._file_name} failed ({single_line_cause})."
            if self.provider == "cuda":
                message += ' Free the GPU\'s memory, or set retrieval.device to "cpu".'
            raise ModelError(message) from error
        return dict(zip(self.output_names, outputs, strict=True))


def choose_provider(device: Device) -> Provider:
    """Resolve the setting `device` to "cuda" or "cpu". Raise a `ModelError` if it is "cuda" and CUDA is unusable."""
    if device != "cpu" and _is_cuda_usable():
        return "cuda"
    if device == "cuda":
        cuda_version = getattr(onnxruntime, "cuda_version", None)
        requirement = f"CUDA {cuda_version}" if cuda_version else "CUDA"
        raise ModelError(
            f"CUDA was asked for and does not load. It needs an NVIDIA GPU and driver that support {requirement}, and "
            '`python start.py install cuda`. To use the CPU, set retrieval.device to "auto" or "cpu".'
        )
    return "cpu"


@functools.cache
def _is_cuda_usable() -> bool:
    """Return whether a convolution runs on CUDA. cuDNN is not loaded until one does."""
    if _CUDA_PROVIDER not in onnxruntime.get_available_providers():
        return False
    onnxruntime.set_default_logger_severity(_FATAL_LOG_LEVEL)
    try:
        with contextlib.redirect_stdout(io.StringIO()):  # ONNX Runtime prints advice if NVIDIA's packages are absent
            onnxruntime.preload_dlls()
            probe_network = OnnxNetwork(SHIPPED_DIRECTORY / "n-casnet-resnet.onnx", "cuda")
        inputs = {}
        for name, (_, channel_count, _, _) in probe_network.input_shapes.items():
            inputs[name] = np.zeros((1, channel_count, 4, 4), np.float32)
        probe_network.run(inputs)
    except Exception:
        return False
    return True
