"""The properties that every stage of the two signal chains must have."""

import functools
import itertools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from affectloop.acquisition.channels.column_mapping import Optics
from affectloop.acquisition.epoch.epoch_stages import TrialSignal
from affectloop.acquisition.processing.pipeline import Pipeline
from affectloop.acquisition.stages.chunk import Chunk
from affectloop.acquisition.stages.dejitter import Dejitter
from affectloop.acquisition.stages.resampling_buffer import ResamplingBuffer
from affectloop.core.config.settings import SignalSettings
from affectloop.core.features import EPOCH_ROW_COUNT
from affectloop.core.montage import Channel, Montage

CHANNELS = (Channel(1, 1, 30.0), Channel(2, 1, 30.0), Channel(3, 1, 10.0))
MONTAGE = Montage("two long channels and a short one", CHANNELS, sources={}, detectors={})
# Together, these must enable every stage that a setting or a quantity selects.
CONFIGURATIONS = {
    "intensity": SignalSettings(),
    "haemoglobin": SignalSettings(short_channel_regression=True, remove_startup_values=False),
}
rng = np.random.default_rng(0)
TIMES = np.cumsum(rng.uniform(0.08, 0.12, 600))
VALUES = 50 + np.cumsum(rng.standard_t(2, (600, 6)), axis=0) / 10
VALUES[100:130, 1] = np.nan
CHUNK_SIZES = st.lists(st.integers(1, 250), min_size=1, max_size=5)


def split_into_chunks(chunk_sizes):
    """Split the test signal into chunks, cycling through `chunk_sizes`."""
    chunks = []
    start_index = 0
    sizes = itertools.cycle(chunk_sizes)
    while start_index < len(TIMES):
        stop_index = start_index + next(sizes)
        chunks.append(Chunk(TIMES[start_index:stop_index], VALUES[start_index:stop_index]))
        start_index = stop_index
    return chunks


def build_pipeline(quantity):
    return Pipeline(CONFIGURATIONS[quantity], MONTAGE, Optics(quantity, ((760.0, 850.0),) * 3))


def build_sample_chain(quantity):
    pipeline = build_pipeline(quantity)
    return pipeline.sample_stages + pipeline.trace_stages


def build_sample_stage(quantity, stage_index):
    return build_sample_chain(quantity)[stage_index]


SAMPLE_STAGE_FACTORIES = [
    pytest.param(functools.partial(build_sample_stage, quantity, index), id=f"{quantity}-{type(stage).__name__}")
    for quantity in CONFIGURATIONS
    for index, stage in enumerate(build_sample_chain(quantity))
]


@pytest.mark.parametrize("build_stage", SAMPLE_STAGE_FACTORIES)
class TestEveryStage:
    @settings(deadline=None, max_examples=25)
    @given(CHUNK_SIZES)
    def test_output_does_not_depend_on_chunking(self, build_stage, chunk_sizes):
        stage = build_stage()
        chunk_outputs = [stage.process(chunk).values for chunk in split_into_chunks(chunk_sizes)]
        expected = build_stage().process(Chunk(TIMES, VALUES)).values
        np.testing.assert_array_equal(np.vstack(chunk_outputs), expected)

    def test_output_does_not_depend_on_later_samples(self, build_stage):
        prefix_output = build_stage().process(Chunk(TIMES[:333], VALUES[:333])).values
        np.testing.assert_array_equal(build_stage().process(Chunk(TIMES, VALUES)).values[:333], prefix_output)

    def test_nan_passes_through_and_later_output_is_finite(self, build_stage):
        output = build_stage().process(Chunk(TIMES, VALUES)).values
        assert np.isnan(output[100:130, 1]).all()
        assert np.isfinite(output[130:]).all()
        assert np.isfinite(output[:, 0]).all()

    def test_input_is_not_modified(self, build_stage):
        values = VALUES.copy()
        build_stage().process(Chunk(TIMES, values))
        np.testing.assert_array_equal(values, VALUES)


@settings(deadline=None, max_examples=25)
@given(CHUNK_SIZES)
def test_dejitter_and_resampling_buffer_do_not_depend_on_chunking(chunk_sizes):
    dejitter = Dejitter(10.0)
    chunked_buffer = ResamplingBuffer(6, 100)
    unchunked_buffer = ResamplingBuffer(6, 100)
    times = []
    for chunk in split_into_chunks(chunk_sizes):
        chunked_buffer.process(chunk)
        times.append(dejitter.process(chunk.times))
    unchunked_buffer.process(Chunk(TIMES, VALUES))
    np.testing.assert_array_equal(np.concatenate(times), Dejitter(10.0).process(TIMES))
    np.testing.assert_array_equal(chunked_buffer.get_window(55, 50).rows, unchunked_buffer.get_window(55, 50).rows)


@pytest.mark.parametrize("quantity", CONFIGURATIONS)
def test_epoch_stages_keep_no_state_and_do_not_modify_their_input(quantity):
    pipeline = build_pipeline(quantity)
    pipeline.process(Chunk(TIMES, VALUES))
    signal = TrialSignal(VALUES.copy(), onset_s=40.1, history_end_s=52.0, good_channels=np.array([True, False, True]))
    for stage in pipeline.epoch_stages:
        input_values = signal.values.copy()
        output = stage.process(signal)
        np.testing.assert_array_equal(signal.values, input_values, err_msg=repr(stage))
        np.testing.assert_array_equal(stage.process(signal).values, output.values, err_msg=repr(stage))
        signal = output
    assert signal.values.shape == (EPOCH_ROW_COUNT, 6)
    assert np.isfinite(signal.values).all()
