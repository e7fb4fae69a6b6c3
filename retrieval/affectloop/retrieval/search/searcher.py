"""Answer a query on one library snapshot: resolve its image and participants, run its rankers, build the results."""

import functools
import hashlib
import math
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from affectloop.core.array_types import BoolArray, ByteArray, Float64Array
from affectloop.core.config.settings import RetrievalSettings
from affectloop.core.errors import QueryError
from affectloop.retrieval.library.database import SALIENCY_HEAD_FILE
from affectloop.retrieval.library.reader import LibrarySnapshot
from affectloop.retrieval.library.vector_index import FEATURE_CODEC, SENTENCE_CODEC, select_top_k
from affectloop.retrieval.locked_property import locked_cached_property
from affectloop.retrieval.participants.pooling import (
    ParticipantContext,
    collect_weighted_trials,
    load_participant_context,
)
from affectloop.retrieval.participants.store import ParticipantKey, ParticipantStore
from affectloop.retrieval.query import MAX_RESULTS, Query, Result, Results
from affectloop.retrieval.search.fusion import SimilarityQuery, ValenceMatch, fuse_scores
from affectloop.retrieval.search.rankers import (
    Ranking,
    build_ranking,
    compute_affective_closeness,
    compute_decoded_valence_arousal,
    fuse_reciprocal_ranks,
)
from affectloop.retrieval.valence.posterior import (
    TrialEvidence,
    ValenceDistribution,
    ValencePosteriorModel,
    apply_likelihood_ratio,
)

if TYPE_CHECKING:
    from affectloop.retrieval.models.image_encoder import ImageEncoder
    from affectloop.retrieval.models.sbert import SentenceEncoder

_CONTEXT_CACHE_SIZE = 8
_RESULT_DECIMALS = 6
_REQUIRED_DATA_BY_RANKER = {"iaps": "norms", "fnirs": "a decoded trial of the participant, or of anyone if pooled"}


class _QueryImage(NamedTuple):
    """The image of a query.

    Attributes
    ----------
    row
        Its library row, or None for an upload that is not in the library.
    mean_pooled_features, saliency_weighted_features : shape (2048,)
        Its encoded features.
    get_caption_embedding
        Returns the encoded embedding of its caption. It is a function because an upload's needs another network.
    prior
        The distribution of its valence before any trial, with scalar fields.
    """

    row: int | None
    mean_pooled_features: ByteArray
    saliency_weighted_features: ByteArray
    get_caption_embedding: Callable[[], ByteArray]
    prior: ValenceDistribution


class _SearchInputs(NamedTuple):
    """A query with its image and its participants resolved against the library.

    Attributes
    ----------
    query_image
        None for a search by text or by valence alone.
    gaze_features
        By row, the features that replace the saliency-weighted ones. Empty unless `query.gaze` is set.
    allowed_rows
        Whether each row may be a result, shape (row,).
    """

    query: Query
    query_image: _QueryImage | None
    context: ParticipantContext
    gaze_features: dict[int, ByteArray]
    allowed_rows: BoolArray

    def require_query_image(self, ranker: str) -> _QueryImage:
        """Return `query_image`, or raise a `QueryError` that names `ranker` if the query has none."""
        if not self.query_image:
            accepted_inputs = "an image or a text" if ranker == "text" else "an image"
            raise QueryError(f"The {ranker} ranker needs {accepted_inputs} to search by.")
        return self.query_image


class Searcher:
    """The search engine for one library snapshot. Any thread may use it. Networks are loaded at their first use.

    Parameters
    ----------
    library
        The snapshot.
    participant_store
        The participants' decoded trials and gaze features.
    settings
        The device and the directory of the pretrained weights. None selects the defaults.
    posterior_model
        The valence model of `library`. None selects the default one.
    """

    def __init__(
        self,
        library: LibrarySnapshot,
        participant_store: ParticipantStore,
        settings: RetrievalSettings | None = None,
        posterior_model: ValencePosteriorModel | None = None,
    ) -> None:
        self.library = library
        self.participant_store = participant_store
        self.posterior_model = posterior_model or ValencePosteriorModel(library)
        self._settings = settings or RetrievalSettings()
        self._load_cached_context = functools.lru_cache(_CONTEXT_CACHE_SIZE)(self._load_context)
        self._rankers: dict[str, Callable[[_SearchInputs, int], Ranking]] = {
            "iaps": self._rank_by_norms,
            "fnirs": self._rank_by_decoded_valence,
            "image": functools.partial(_rank_by_similarity, self._build_image_similarity),
            "text": functools.partial(_rank_by_similarity, self._build_text_similarity),
            "saliency": functools.partial(_rank_by_similarity, self._build_saliency_similarity),
        }

    @locked_cached_property
    def image_encoder(self) -> ImageEncoder:
        """Load the image networks with the library's saliency head. The first access imports ONNX Runtime."""
        from affectloop.retrieval.models.image_encoder import ImageEncoder

        return ImageEncoder(self._settings, self.library.directory / SALIENCY_HEAD_FILE)

    @locked_cached_property
    def sentence_encoder(self) -> SentenceEncoder:
        """Load the text network. The first access imports ONNX Runtime."""
        from affectloop.retrieval.models.sbert import SentenceEncoder

        return SentenceEncoder(self._settings)

    def get_participant_context(self, participant_id: str | None, pooled: bool) -> ParticipantContext:
        """Return `load_participant_context` for `participant_id` and `pooled`, cached until the store changes."""
        return self._load_cached_context(participant_id, pooled, self.participant_store.revision)

    def collect_earlier_trials(self, participant_id: str, pooled: bool) -> list[TrialEvidence]:
        """Return the stored trials of real participants that a new closed loop starts from.

        Parameters
        ----------
        participant_id
            The session's participant, who need not be in the store.
        pooled
            Whether the other participants' trials count too.

        Returns
        -------
        list
            The trials whose log likelihood ratio is not 0.
        """
        trials = collect_weighted_trials(
            self.participant_store,
            self.library,
            ParticipantKey(participant_id, simulated=False),
            pooled=pooled,
            simulated=False,
        )
        return [TrialEvidence(trial.row, trial.log_likelihood_ratio) for trial in trials if trial.log_likelihood_ratio]

    def search(self, query: Query) -> Results:
        """Rank the library's images for `query`.

        Raises
        ------
        NotFoundError
            If the library lacks the query's image or participant.
        QueryError
            If a ranker lacks the input or the data that it needs.
        ImageError
            If the upload cannot be decoded.
        ModelError
            If a network that the query needs cannot be loaded.
        """
        inputs = self._resolve_query(query)
        context = inputs.context
        if query.rankers == ("fusion",):
            valence_match, target_valence = self._build_valence_match(query, inputs.query_image, context.posterior)
            similarity = self._build_fusion_similarity(inputs)
            ranking = fuse_scores(similarity, valence_match, query.feeling, inputs.allowed_rows, query.k)
        else:
            target_valence = query.valence
            ranking = self._run_rankers(inputs)
        return Results(
            results=self._build_results(ranking, context.posterior),
            valence=target_valence,
            trials=len(context.trials),
            simulated=context.simulated,
        )

    def _resolve_query(self, query: Query) -> _SearchInputs:
        """Look up the query's participants and its image, and exclude that image from the results."""
        context = self.get_participant_context(query.participant, query.pooled)
        query_image = self._resolve_query_image(query)
        gaze_features = context.gaze_features if query.gaze else {}
        allowed_rows = self.library.is_present.copy()
        if query_image and query_image.row is not None:
            allowed_rows[query_image.row] = False
            if query_image.row in gaze_features:
                query_image = query_image._replace(saliency_weighted_features=gaze_features[query_image.row])
        return _SearchInputs(query, query_image, context, gaze_features, allowed_rows)

    def _run_rankers(self, inputs: _SearchInputs) -> Ranking:
        """Run the query's rankers, and combine several by reciprocal rank fusion."""
        query = inputs.query
        if len(query.rankers) == 1:
            ranking = self._rankers[query.rankers[0]](inputs, query.k)
        else:
            rankings = {name: self._rankers[name](inputs, MAX_RESULTS) for name in query.rankers}
            ranking = fuse_reciprocal_ranks(rankings, query.k)
        if not len(ranking.rows) and inputs.allowed_rows.any():
            for name, required_data in _REQUIRED_DATA_BY_RANKER.items():
                if name in query.rankers:
                    raise QueryError(
                        f"The {name} ranker needs {required_data}, for the query's image and for other images. "
                        "Use the fusion."
                    )
        return ranking

    def _build_results(self, ranking: Ranking, posterior: ValenceDistribution) -> list[Result]:
        """Join `ranking` with each image's name, caption and valence distribution."""
        entries = self.library.read_entries(ranking.rows.tolist())
        result_posterior = posterior.select_rows(ranking.rows)
        lacks_norm = np.isnan(self.library.valence[ranking.rows])
        columns = [ranking.scores, result_posterior.mean, result_posterior.sd, *ranking.score_components.values()]
        numeric_rows = np.array(columns).T.round(_RESULT_DECIMALS).tolist()
        results = []
        for entry, numeric_row, is_estimated in zip(entries, numeric_rows, lacks_norm, strict=True):
            score, mean, sd, *score_components = numeric_row
            result = Result(
                image=entry.name,
                score=score,
                shares=dict(zip(ranking.score_components, score_components, strict=True)),
                valence=mean,
                valence_sd=sd,
                source="content" if is_estimated else "norms",
                caption=entry.caption,
            )
            results.append(result)
        return results

    def _resolve_query_image(self, query: Query) -> _QueryImage | None:
        """Return the image that `query` names or uploads, or None. An upload of an indexed file is not decoded."""
        if query.image is not None:
            return self._load_stored_image(self.library.get_row(query.image))
        if query.upload is None:
            return None
        file_digest = hashlib.sha256(query.upload).digest()
        row = self.library.find_row_by_file_digest(file_digest)
        if row is not None:
            return self._load_stored_image(row)
        return self._encode_uploaded_image(query.upload)

    def _load_stored_image(self, row: int) -> _QueryImage:
        library = self.library
        caption_embedding = library.caption_embeddings.vectors[library.caption_rows[row]]
        return _QueryImage(
            row=row,
            mean_pooled_features=library.mean_pooled_features.vectors[row],
            saliency_weighted_features=library.saliency_weighted_features.vectors[row],
            get_caption_embedding=lambda: caption_embedding,
            prior=self.posterior_model.prior.select_rows(row),
        )

    def _encode_uploaded_image(self, content: bytes) -> _QueryImage:
        """Decode the image file `content`, and run the networks on it unless the library has the same pixels."""
        from affectloop.retrieval.library.feature_extraction import decode_image

        decoded_image = decode_image(Path("of the query"), content)  # the path only names it in errors
        row = self.library.find_row_by_pixel_digest(decoded_image.pixel_digest)
        if row is not None:
            return self._load_stored_image(row)
        [encoder_output] = self.image_encoder.encode_images([decoded_image.image], [decoded_image.backbone_pixels])
        mean_pooled_features = FEATURE_CODEC.encode(encoder_output.mean_pooled_features)
        weighted_features = FEATURE_CODEC.encode(encoder_output.compute_weighted_features())
        estimated_valence = self.library.valence_model.estimate_valence(mean_pooled_features, weighted_features)
        return _QueryImage(
            row=None,
            mean_pooled_features=mean_pooled_features,
            saliency_weighted_features=weighted_features,
            get_caption_embedding=lambda: self._embed_text(self.image_encoder.build_caption(encoder_output)),
            prior=apply_likelihood_ratio(estimated_valence, np.array(self.posterior_model.unrated_sd)),
        )

    def _embed_text(self, text: str) -> ByteArray:
        """Return the encoded embedding of `text`, shape (384,)."""
        valid_text = text.encode(errors="replace").decode()  # the tokenizer rejects lone surrogates
        [embedding] = self.sentence_encoder.embed_texts([valid_text])
        return SENTENCE_CODEC.encode(embedding)

    def _build_fusion_similarity(self, inputs: _SearchInputs) -> SimilarityQuery | None:
        """Return the similarity term of the fusion, or None for a search by valence alone."""
        if inputs.query_image:
            return self._build_saliency_similarity(inputs)
        if inputs.query.text:
            return self._build_text_similarity(inputs)
        return None

    def _build_text_similarity(self, inputs: _SearchInputs) -> SimilarityQuery:
        """Compare the captions with the query's text, or with the caption of its image."""
        text = inputs.query.text
        embedding = self._embed_text(text) if text else inputs.require_query_image("text").get_caption_embedding()
        return SimilarityQuery(
            "text", self.library.caption_embeddings, embedding, row_mapping=self.library.caption_rows
        )

    def _build_image_similarity(self, inputs: _SearchInputs) -> SimilarityQuery:
        """Compare the mean-pooled features."""
        query_image = inputs.require_query_image("image")
        return SimilarityQuery("image", self.library.mean_pooled_features, query_image.mean_pooled_features)

    def _build_saliency_similarity(self, inputs: _SearchInputs) -> SimilarityQuery:
        """Compare the saliency-weighted features, or the fixation-weighted ones where `inputs` has them."""
        query_image = inputs.require_query_image("saliency")
        return SimilarityQuery(
            "saliency",
            self.library.saliency_weighted_features,
            query_image.saliency_weighted_features,
            vector_overrides=inputs.gaze_features,
        )

    def _build_valence_match(
        self, query: Query, query_image: _QueryImage | None, posterior: ValenceDistribution
    ) -> tuple[ValenceMatch | None, float | None]:
        """Return the valence term of the fusion and its target valence, which are None for a search by text alone."""
        prior = self.posterior_model.prior
        if query.valence is not None:
            score_closeness = functools.partial(
                ValenceDistribution.compute_target_closeness, target_valence=query.valence
            )
            valence_match = ValenceMatch(
                score_posterior=score_closeness, posterior=posterior, score_prior=score_closeness, prior=prior
            )
            return valence_match, query.valence
        if not query_image:
            return None, None
        query_posterior = query_image.prior if query_image.row is None else posterior.select_rows(query_image.row)
        valence_match = ValenceMatch(
            score_posterior=lambda distribution: distribution.compute_class_agreement(query_posterior),
            posterior=posterior,
            score_prior=lambda distribution: distribution.compute_class_agreement(query_image.prior),
            prior=prior,
        )
        return valence_match, round(float(query_posterior.mean), _RESULT_DECIMALS)

    def _rank_by_norms(self, inputs: _SearchInputs, result_count: int) -> Ranking:
        """Rank by distance in the norms' valence and arousal."""
        valence_arousal = np.column_stack([self.library.valence, self.library.arousal]).astype(np.float64)
        return _rank_by_distance("iaps", valence_arousal, inputs, result_count)

    def _rank_by_decoded_valence(self, inputs: _SearchInputs, result_count: int) -> Ranking:
        """Rank by distance in the valence and arousal that the decoded trials imply."""
        probabilities = ((trial.row, trial.p_positive) for trial in inputs.context.trials)
        valence_arousal = compute_decoded_valence_arousal(self.library, probabilities)
        return _rank_by_distance("fnirs", valence_arousal, inputs, result_count)

    def _load_context(self, participant_id: str | None, pooled: bool, _store_revision: object) -> ParticipantContext:
        """Load the context. `_store_revision` is only a cache key, so that a change to the store invalidates it."""
        return load_participant_context(self.participant_store, self.posterior_model, participant_id, pooled)


def _rank_by_similarity(
    build_similarity: Callable[[_SearchInputs], SimilarityQuery], inputs: _SearchInputs, result_count: int
) -> Ranking:
    """Rank by the similarity that `build_similarity` returns, without a valence term."""
    return fuse_scores(build_similarity(inputs), None, 0, inputs.allowed_rows, result_count)


def _rank_by_distance(ranker: str, valence_arousal: Float64Array, inputs: _SearchInputs, result_count: int) -> Ranking:
    """Rank the rows of `valence_arousal`, shape (row, 2), by distance from the query's valence or else its image."""
    if inputs.query.valence is not None:
        target = np.array([inputs.query.valence, math.nan])
    elif inputs.query_image and inputs.query_image.row is not None:
        target = valence_arousal[inputs.query_image.row]
    else:
        target = np.full(2, math.nan)
    scores = compute_affective_closeness(valence_arousal, target)
    rows = select_top_k(scores.astype(np.float32), MAX_RESULTS, inputs.allowed_rows & ~np.isnan(scores))
    return build_ranking(rows, {ranker: scores[rows]}, result_count)
