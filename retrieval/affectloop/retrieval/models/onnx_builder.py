"""Build the ONNX graphs of the ImageNet backbones directly from timm's weights, so that inference needs no torch.

Increment `pretrained_weights.GRAPH_VERSION` after any change to the graphs, because they are cached.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import TensorProto, helper, numpy_helper

from affectloop.core.array_types import Float32Array

Tensors = Mapping[str, Float32Array]
_OPSET = 17
_IR_VERSION = 8
_IMAGENET_MEAN = (0.485, 0.456, 0.406)
_IMAGENET_SD = (0.229, 0.224, 0.225)
_BATCH_NORM_EPSILON = 1e-5
_RESNET50_BLOCK_COUNTS = (3, 4, 6, 3)  # by stage
_VGG16_LAYER_INDICES = ((0, 2), (5, 7), (10, 12, 14), (17, 19, 21), (24, 26, 28))  # timm's convolutions, by block


class _GraphBuilder:
    """An ONNX graph under construction, with the input `pixels`: RGB bytes, shape (image, row, column, 3), of any size.

    Each `add_` method returns the name of the tensor that it adds, and `x` is the name of its input tensor.
    """

    def __init__(self, tensors: Tensors) -> None:
        self._tensors = tensors
        self._nodes: list[onnx.NodeProto] = []
        self._constants: dict[str, TensorProto] = {}

    def add_node(self, operation: str, *inputs: str, **attributes: Any) -> str:
        """Add a node of the ONNX operator `operation`."""
        output = f"{operation}_{len(self._nodes)}"
        self._nodes.append(helper.make_node(operation, inputs, [output], **attributes))
        return output

    def add_constant(self, name: str, values: Any) -> str:
        """Add `values` as a single-precision initialiser called `name`."""
        self._constants[name] = numpy_helper.from_array(np.asarray(values, np.float32), name)
        return name

    def add_input_normalization(self) -> str:
        """Convert `pixels` to floats of shape (image, 3, row, column), standardised by ImageNet's statistics."""
        mean = self.add_constant("mean", 255 * np.reshape(_IMAGENET_MEAN, (3, 1, 1)))
        sd = self.add_constant("sd", 255 * np.reshape(_IMAGENET_SD, (3, 1, 1)))
        x = self.add_node("Transpose", "pixels", perm=[0, 3, 1, 2])
        x = self.add_node("Cast", x, to=TensorProto.FLOAT)
        x = self.add_node("Sub", x, mean)
        return self.add_node("Div", x, sd)

    def add_convolution(self, x: str, layer_name: str, batch_norm_name: str | None = None, stride: int = 1) -> str:
        """Add the convolution `layer_name`, with the batch normalisation `batch_norm_name` folded into its weights."""
        weight: NDArray[np.floating] = self._tensors[f"{layer_name}.weight"]
        bias: NDArray[np.floating]
        if batch_norm_name:
            running_sd = np.sqrt(self._tensors[f"{batch_norm_name}.running_var"] + _BATCH_NORM_EPSILON)
            gain = self._tensors[f"{batch_norm_name}.weight"] / running_sd
            bias = self._tensors[f"{batch_norm_name}.bias"] - gain * self._tensors[f"{batch_norm_name}.running_mean"]
            weight = weight * gain[:, None, None, None]
        else:
            bias = self._tensors[f"{layer_name}.bias"]
        weight_name = self.add_constant(f"{layer_name}.weight", weight)
        bias_name = self.add_constant(f"{layer_name}.bias", bias)
        padding = weight.shape[-1] // 2
        return self.add_node("Conv", x, weight_name, bias_name, strides=[stride] * 2, pads=[padding] * 4)

    def serialize_model(self, outputs: dict[str, str]) -> bytes:
        """Return the ONNX file's bytes. `outputs` maps each output name of the model to a tensor of the graph."""
        self._nodes += [helper.make_node("Identity", [source], [name]) for name, source in outputs.items()]
        graph = helper.make_graph(
            self._nodes,
            "trunk",
            [helper.make_tensor_value_info("pixels", TensorProto.UINT8, ["pictures", "rows", "columns", 3])],
            [helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in outputs],
            list(self._constants.values()),
        )
        model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", _OPSET)], ir_version=_IR_VERSION)
        return bytes(model.SerializeToString())


def build_resnet50(tensors: Tensors) -> bytes:
    """Build ResNet-50 from timm's `tensors`, and return the ONNX file's bytes.

    Its outputs are "stage2", "stage3" and "stage4", at 1/8, 1/16 and 1/32 of the image's size, and ImageNet's "logits".
    """
    builder = _GraphBuilder(tensors)
    x = builder.add_input_normalization()
    x = builder.add_convolution(x, "conv1", "bn1", stride=2)
    x = builder.add_node("Relu", x)
    x = builder.add_node("MaxPool", x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    outputs = {}
    for stage_number, block_count in enumerate(_RESNET50_BLOCK_COUNTS, 1):
        for block_index in range(block_count):
            x = _add_bottleneck_block(builder, x, stage_number, block_index)
        if stage_number > 1:
            outputs[f"stage{stage_number}"] = x
    x = builder.add_node("GlobalAveragePool", x)
    x = builder.add_node("Flatten", x)
    classifier_weight = builder.add_constant("fc.weight", tensors["fc.weight"])
    classifier_bias = builder.add_constant("fc.bias", tensors["fc.bias"])
    outputs["logits"] = builder.add_node("Gemm", x, classifier_weight, classifier_bias, transB=1)
    return builder.serialize_model(outputs)


def _add_bottleneck_block(builder: _GraphBuilder, x: str, stage_number: int, block_index: int) -> str:
    """Add one residual block of ResNet-50. The first block of stages 2 to 4 halves the resolution."""
    name = f"layer{stage_number}.{block_index}"
    stride = 2 if stage_number > 1 and block_index == 0 else 1
    shortcut = x
    if block_index == 0:
        shortcut = builder.add_convolution(x, f"{name}.downsample.0", f"{name}.downsample.1", stride)
    x = builder.add_convolution(x, f"{name}.conv1", f"{name}.bn1")
    x = builder.add_node("Relu", x)
    x = builder.add_convolution(x, f"{name}.conv2", f"{name}.bn2", stride)
    x = builder.add_node("Relu", x)
    x = builder.add_convolution(x, f"{name}.conv3", f"{name}.bn3")
    x = builder.add_node("Add", x, shortcut)
    return builder.add_node("Relu", x)


def build_vgg16(tensors: Tensors) -> bytes:
    """Build CASNet's two VGG-16 streams from timm's `tensors`, and return the ONNX file's bytes.

    Each stream ends at the fifth pooling layer. The output "fine" is that of the image at its full size, and "coarse"
    that of the image at half its size.
    """
    builder = _GraphBuilder(tensors)
    full_resolution = builder.add_input_normalization()
    half_resolution = builder.add_node("AveragePool", full_resolution, kernel_shape=[2, 2], strides=[2, 2])
    fine = _add_vgg16_stream(builder, full_resolution)
    coarse = _add_vgg16_stream(builder, half_resolution)
    return builder.serialize_model({"fine": fine, "coarse": coarse})


def _add_vgg16_stream(builder: _GraphBuilder, x: str) -> str:
    for layer_indices in _VGG16_LAYER_INDICES:
        for layer_index in layer_indices:
            x = builder.add_convolution(x, f"features.{layer_index}")
            x = builder.add_node("Relu", x)
        x = builder.add_node("MaxPool", x, kernel_shape=[2, 2], strides=[2, 2])
    return x
