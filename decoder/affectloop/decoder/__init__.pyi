from .evaluation.cohort_scores import (
    EVALUATED_TARGETS,
    CohortScores,
    ScoreDifference,
    compute_score_difference,
    evaluate_cohort,
)
from .evaluation.config import EvaluationConfig
from .evaluation.metrics import MeanEstimate, compute_auc, estimate_mean
from .evaluation.subset_evaluator import is_scorable
from .initial_model import describe_initial_model, load_initial_model
from .model_file import ModelFile, build_model_header
from .models.registry import MODEL_MODULES, check_model_name, load_model_definition
from .online_decoder import OnlineDecoder
from .priors.group_prior import DecodingTarget
from .priors.montage_geometry import OptodePositions, get_optode_positions
from .priors.participant_statistics import compute_statistics_with_recordings
from .priors.trial_exclusion import exclude_replayed_recording
from .priors.trial_fingerprints import find_repeated_trial
from .worker import run_decoder_worker

__all__ = [
    "EVALUATED_TARGETS",
    "MODEL_MODULES",
    "CohortScores",
    "DecodingTarget",
    "EvaluationConfig",
    "MeanEstimate",
    "ModelFile",
    "OnlineDecoder",
    "OptodePositions",
    "ScoreDifference",
    "build_model_header",
    "check_model_name",
    "compute_auc",
    "compute_score_difference",
    "compute_statistics_with_recordings",
    "describe_initial_model",
    "estimate_mean",
    "evaluate_cohort",
    "exclude_replayed_recording",
    "find_repeated_trial",
    "get_optode_positions",
    "is_scorable",
    "load_initial_model",
    "load_model_definition",
    "run_decoder_worker",
]
