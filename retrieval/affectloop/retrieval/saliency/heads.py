"""The saliency heads as torch modules: the trainable layers on top of a frozen backbone.

Only training imports this module. Everything else runs the exported ONNX files, whose tensors are named after the
layer attributes here, so those names must not change. All tensors have shape (image, channel, row, column).
"""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

_POOLING_GRID = (4, 6)
_MIXTURE_COUNT = 16
_BOTTLENECK_RANK = 32


def _resize_to_match(feature_maps: Tensor, reference: Tensor) -> Tensor:
    """Resize `feature_maps` bilinearly to the height and width of `reference`."""
    return functional.interpolate(feature_maps, size=reference.shape[-2:], mode="bilinear")


class ChannelWeighting(nn.Module):
    """Predict one weight per image and channel, by max pooling and a dense layer without activation (Fan et al., 2018).

    The paper's dense layer has 113 million weights. Here it is factorised into three small linear maps: `mix` over the
    input channels, `gather` over a fixed spatial grid, and `spread` to the output channels. All weights start at 1.

    Parameters
    ----------
    input_channels
        The number of channels from which the weights are predicted.
    output_channels
        The number of weights to predict.
    """

    def __init__(self, input_channels: int, output_channels: int) -> None:
        super().__init__()
        self.mix = nn.Conv2d(input_channels, _MIXTURE_COUNT, 1)
        self.gather = nn.Linear(_MIXTURE_COUNT * _POOLING_GRID[0] * _POOLING_GRID[1], _BOTTLENECK_RANK)
        self.spread = nn.Linear(_BOTTLENECK_RANK, output_channels)
        nn.init.zeros_(self.spread.weight)
        nn.init.ones_(self.spread.bias)

    def forward(self, feature_maps: Tensor) -> Tensor:
        """Return the weights for `feature_maps`, shape (image, output channel, 1, 1)."""
        mixtures = self.mix(functional.max_pool2d(feature_maps, 2))
        pooled_grid = functional.interpolate(mixtures, size=_POOLING_GRID, mode="bilinear")
        grid_features = functional.dropout(pooled_grid.flatten(1), 0.5, self.training)
        weights: Tensor = self.spread(self.gather(grid_features))
        return weights[:, :, None, None]


class SaliencyHead(nn.Module):
    """The base of the heads, which convert a backbone's feature maps to the log fixation density, up to a constant.

    Parameters
    ----------
    scales
        For each feature map, the divisor of each channel, shape (channel,), from its root mean square in training.
    """

    def __init__(self, scales: Sequence[Tensor]) -> None:
        super().__init__()
        self.gains = nn.ParameterList(nn.Parameter(1 / scale[:, None, None], requires_grad=False) for scale in scales)

    def scale_feature_maps(self, *feature_maps: Tensor) -> list[Tensor]:
        """Divide each of `feature_maps` by its channel scales."""
        return [feature_map * gain for feature_map, gain in zip(feature_maps, self.gains, strict=True)]


class CasNetHead(SaliencyHead):
    """CASNet's head: the two VGG-16 streams are concatenated, weighted by channel, and read out by a 1×1 convolution.

    A cell of the feature map is 32 pixels wide, which is coarser than the precision of gaze. The read-out therefore
    predicts each quarter of a cell separately, and a learned kernel smooths the result.

    Parameters
    ----------
    scales
        The channel scales of the fine and the coarse stream.
    has_channel_weighting
        Whether to include `ChannelWeighting`.
    """

    def __init__(self, scales: Sequence[Tensor], has_channel_weighting: bool) -> None:
        super().__init__(scales)
        channel_count = sum(map(len, scales))
        self.weighting = ChannelWeighting(channel_count, channel_count) if has_channel_weighting else None
        self.drop = nn.Dropout2d(0.25)
        self.read_out = nn.Conv2d(channel_count, 4, 1, bias=False)
        self.smooth = nn.Conv2d(1, 1, 7, padding=3)
        nn.init.normal_(self.read_out.weight, std=1e-3)
        nn.init.dirac_(self.smooth.weight)

    def forward(self, fine: Tensor, coarse: Tensor) -> Tensor:
        """Return the log fixation density, with one channel and twice the resolution of `fine`."""
        fine, coarse = self.scale_feature_maps(fine, coarse)
        stacked = torch.cat([fine, _resize_to_match(coarse, fine)], 1)
        stacked = self.drop(stacked)
        if self.weighting:
            # The weights are damped toward 1, because they otherwise overfit a few hundred images.
            stacked = stacked * (0.9 + 0.1 * self.weighting(stacked))
        quarter_cell_logits = functional.pixel_shuffle(self.read_out(stacked), 2)
        logits: Tensor = self.smooth(quarter_cell_logits)
        return logits


class PyramidHead(SaliencyHead):
    """A feature pyramid on ResNet-50's stages 2 to 4, in which stage 4 predicts the channel weights of all three.

    The stages are merged from coarse to fine, so the deep stage determines which objects are salient and the shallow
    stage localises them.

    Parameters
    ----------
    scales
        The channel scales of the three stages, finest first.
    has_channel_weighting
        Whether to include `ChannelWeighting`.
    """

    def __init__(self, scales: Sequence[Tensor], has_channel_weighting: bool) -> None:
        super().__init__(scales)
        self.channel_counts = [len(scale) for scale in scales]
        width = 96
        fine_width = 32
        stage4_channels = self.channel_counts[-1]
        self.weighting = ChannelWeighting(stage4_channels, sum(self.channel_counts)) if has_channel_weighting else None
        self.drop = nn.Dropout2d(0.4)
        self.reduce = nn.ModuleList(
            _build_convolution_block(input_channels, output_channels, 1)
            for input_channels, output_channels in zip(self.channel_counts, (fine_width, width, width), strict=True)
        )
        self.context = _build_convolution_block(width, width, 3)
        self.middle = nn.Sequential(
            _build_convolution_block(width, width, 3), _build_convolution_block(width, fine_width, 3, dilation=2)
        )
        self.fine = nn.Sequential(
            _build_convolution_block(fine_width, fine_width // 2, 3), nn.Conv2d(fine_width // 2, 1, 5, padding=2)
        )

    def forward(self, stage2: Tensor, stage3: Tensor, stage4: Tensor) -> Tensor:
        """Return the log fixation density, with one channel and the resolution of `stage2`."""
        feature_maps = self.scale_feature_maps(stage2, stage3, stage4)
        if self.weighting:
            scaled_stage4 = feature_maps[-1]
            weights = self.weighting(scaled_stage4).split(self.channel_counts, 1)
            feature_maps = [feature_map * weight for feature_map, weight in zip(feature_maps, weights, strict=True)]
        fine, middle, deep = (
            reduce(self.drop(feature_map)) for reduce, feature_map in zip(self.reduce, feature_maps, strict=True)
        )
        deep = deep + self.context(deep)
        middle = self.middle(middle + _resize_to_match(deep, middle))
        logits: Tensor = self.fine(fine + _resize_to_match(middle, fine))
        return logits


def _build_convolution_block(
    input_channels: int, output_channels: int, kernel_size: int, dilation: int = 1
) -> nn.Module:
    """Build a size-preserving convolution, followed by batch normalisation and a ReLU."""
    convolution = nn.Conv2d(
        input_channels,
        output_channels,
        kernel_size,
        padding=dilation * (kernel_size // 2),
        dilation=dilation,
        bias=False,
    )
    return nn.Sequential(convolution, nn.BatchNorm2d(output_channels), nn.ReLU())
