from .analysis.attention import (
    FIRST_FIXATION_COUNT,
    ObjectScore,
    compute_cell_size_px,
    compute_image_fixation_map,
    score_objects,
)
from .analysis.loaders import (
    EMOD_FIXATIONS_FILE_NAME,
    EMOD_OUTLINES_FILE_NAME,
    ObjectOutline,
    match_outlines,
    read_emod_fixations,
    read_session_fixations,
)
from .analysis.sentiment_statistics import (
    AnovaTerm,
    AttentionSummary,
    SentimentEffects,
    TukeyContrast,
    compute_sentiment_effects,
)
from .environment_checks import check_tracker, load_configured_image_set, open_screen
from .frame_loop import KEY_BY_ACTION, QUIT_KEY
from .interfaces import ImagePlacement, Scene
from .paradigm import Paradigm, load_paradigm
from .presenter import run_presenter
from .trial_order import generate_trial_order
from .trial_runner import TrialRunner

__all__ = [
    "EMOD_FIXATIONS_FILE_NAME",
    "EMOD_OUTLINES_FILE_NAME",
    "FIRST_FIXATION_COUNT",
    "KEY_BY_ACTION",
    "QUIT_KEY",
    "AnovaTerm",
    "AttentionSummary",
    "ImagePlacement",
    "ObjectOutline",
    "ObjectScore",
    "Paradigm",
    "Scene",
    "SentimentEffects",
    "TrialRunner",
    "TukeyContrast",
    "check_tracker",
    "compute_cell_size_px",
    "compute_image_fixation_map",
    "compute_sentiment_effects",
    "generate_trial_order",
    "load_configured_image_set",
    "load_paradigm",
    "match_outlines",
    "open_screen",
    "read_emod_fixations",
    "read_session_fixations",
    "run_presenter",
    "score_objects",
]
