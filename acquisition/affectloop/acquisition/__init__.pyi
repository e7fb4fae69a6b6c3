from .channels.column_mapping import MIN_RATE_HZ, map_columns
from .engine import Engine
from .formats.bids_events import find_events_table, is_bad_signal_event
from .formats.recording import Annotation, Recording, find_own_events_table
from .formats.registry import (
    derive_participant_id,
    find_formats_by_suffix,
    has_recording_suffix,
    is_recording,
    list_recordings,
    read_recording,
)
from .formats.snirf.replay_metadata import GAP_EVENT_NAME, INTERRUPTED_REASON, build_timestamp_datasets
from .formats.snirf.uniform_runs import UniformRun, build_uniform_runs
from .formats.snirf.writer import CHROMOPHORES, SnirfMeasurement, SnirfStimulus, write_measurement
from .formats.unsupported import reject_unsupported_directory
from .formats.xdf.reader import parse_session_xdf
from .lsl.player import LockstepPlayer, LslPlayer
from .lsl.stream_diagnostics import StreamDiagnostics, collect_stream_diagnostics
from .montage_selection import choose_montage, collect_samples, describe_montage_mismatch, select_montage
from .processing.mne_reference import compute_offline_features
from .records import Record, Samples, StreamHeader, throttle_records
from .session_publisher import SessionPublisher
from .simulator.oxysoft_stream import BURST_SAMPLE_COUNT, START_UP_S, OxySoftSimulator, generate_oxysoft_records
from .simulator.snirf_export import write_study_snirf
from .simulator.study import TRUE_RATE_HZ, SimulatedStudy
from .stages.chunk import Chunk
from .stream_selection import PRIVATE_STREAM_PREFIX
from .worker import SupervisorConnection, resume_acquisition, run_acquisition

__all__ = [
    "BURST_SAMPLE_COUNT",
    "CHROMOPHORES",
    "GAP_EVENT_NAME",
    "INTERRUPTED_REASON",
    "MIN_RATE_HZ",
    "PRIVATE_STREAM_PREFIX",
    "START_UP_S",
    "TRUE_RATE_HZ",
    "Annotation",
    "Chunk",
    "Engine",
    "LockstepPlayer",
    "LslPlayer",
    "OxySoftSimulator",
    "Record",
    "Recording",
    "Samples",
    "SessionPublisher",
    "SimulatedStudy",
    "SnirfMeasurement",
    "SnirfStimulus",
    "StreamDiagnostics",
    "StreamHeader",
    "SupervisorConnection",
    "UniformRun",
    "build_timestamp_datasets",
    "build_uniform_runs",
    "choose_montage",
    "collect_samples",
    "collect_stream_diagnostics",
    "compute_offline_features",
    "derive_participant_id",
    "describe_montage_mismatch",
    "find_events_table",
    "find_formats_by_suffix",
    "find_own_events_table",
    "generate_oxysoft_records",
    "has_recording_suffix",
    "is_bad_signal_event",
    "is_recording",
    "list_recordings",
    "map_columns",
    "parse_session_xdf",
    "read_recording",
    "reject_unsupported_directory",
    "resume_acquisition",
    "run_acquisition",
    "select_montage",
    "throttle_records",
    "write_measurement",
    "write_study_snirf",
]
