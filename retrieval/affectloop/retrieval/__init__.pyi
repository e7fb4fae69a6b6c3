from .http_api import build_library_router, create_retrieval_app, register_error_handlers
from .library.indexing import IndexingReport, index_directory
from .library.reader import LibrarySnapshot
from .library.valence_regression import SHIPPED_VALENCE_MODEL_PATH
from .models.backbones import BACKBONES
from .models.image_encoder import ImageEncoder, resolve_head_path
from .models.runtime import choose_provider
from .models.saliency_maps import compute_density, render_overlay
from .query import DEFAULT_VALENCE_WEIGHT, MAX_UPLOAD_BYTES, Query, Results
from .recommendation.recommender import Recommender, compute_allowed_rows, hash_earlier_trials
from .recommendation.worker import run_recommendation_worker
from .saliency.fixation_dataset import FixatedImage, match_fixated_images, read_fixation_table, split_dataset
from .saliency.map_export import export_saliency_maps
from .saliency.metrics import SALIENCY_METRICS
from .saliency.scoring import score_images
from .saliency.training import TRAINING_RECIPES, TrainingExample, export_head, generate_examples, train_head
from .search.searcher import Searcher
from .service import OpenLibrary
from .session_ingest import EventIngester, IngestWorker
from .valence.posterior import INDIVIDUAL_RATING_SD
from .valence.regression_training import train_valence_regression

__all__ = [
    "BACKBONES",
    "DEFAULT_VALENCE_WEIGHT",
    "INDIVIDUAL_RATING_SD",
    "MAX_UPLOAD_BYTES",
    "SALIENCY_METRICS",
    "SHIPPED_VALENCE_MODEL_PATH",
    "TRAINING_RECIPES",
    "EventIngester",
    "FixatedImage",
    "ImageEncoder",
    "IndexingReport",
    "IngestWorker",
    "LibrarySnapshot",
    "OpenLibrary",
    "Query",
    "Recommender",
    "Results",
    "Searcher",
    "TrainingExample",
    "build_library_router",
    "choose_provider",
    "compute_allowed_rows",
    "compute_density",
    "create_retrieval_app",
    "export_head",
    "export_saliency_maps",
    "generate_examples",
    "hash_earlier_trials",
    "index_directory",
    "match_fixated_images",
    "read_fixation_table",
    "register_error_handlers",
    "render_overlay",
    "resolve_head_path",
    "run_recommendation_worker",
    "score_images",
    "split_dataset",
    "train_head",
    "train_valence_regression",
]
