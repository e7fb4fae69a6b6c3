import numpy as np
import pytest

from affectloop.core.errors import ModelError
from affectloop.retrieval.models.runtime import SHIPPED_DIRECTORY, OnnxNetwork


def test_inference_error_is_one_line_with_model_name():
    network = OnnxNetwork(SHIPPED_DIRECTORY / "n-casnet-resnet.onnx", "cpu")
    single_channel_inputs = {name: np.zeros((1, 1, 4, 4), np.float32) for name in network.input_shapes}
    with pytest.raises(ModelError, match=r"\AThe model n-casnet-resnet\.onnx failed [^\n]*\Z"):
        network.run(single_channel_inputs)
