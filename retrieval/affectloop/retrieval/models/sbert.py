"""Embed captions and query texts with all-MiniLM-L6-v2 (Reimers and Gurevych, 2019), for search by text."""

from collections.abc import Sequence

import numpy as np
from tokenizers import Tokenizer, Truncation

from affectloop.core.array_types import Float32Array, IntArray
from affectloop.core.config.settings import RetrievalSettings
from affectloop.retrieval.models import pretrained_weights
from affectloop.retrieval.models.runtime import OnnxNetwork, choose_provider

_MAX_TOKEN_COUNT = 256  # the length at which the model was trained
_EMBEDDING_DIMENSION = 384
_BATCH_SIZE = 64


class SentenceEncoder:
    """The sentence embedding network and its tokenizer. Any thread may use it.

    Parameters
    ----------
    settings
        The device and the directory of the pretrained weights.
    """

    def __init__(self, settings: RetrievalSettings) -> None:
        model_path = pretrained_weights.fetch_cached_model(pretrained_weights.SBERT_MODEL, settings.models)
        self._network = OnnxNetwork(model_path, choose_provider(settings.device))
        tokenizer_path = pretrained_weights.fetch_cached_model(pretrained_weights.SBERT_TOKENIZER, settings.models)
        tokenizer = Tokenizer.from_file(tokenizer_path)
        tokenizer.padding = None
        tokenizer.truncation = Truncation(_MAX_TOKEN_COUNT)
        self._tokenizer = tokenizer.compile()

    def embed_texts(self, texts: Sequence[str]) -> Float32Array:
        """Return a unit vector for each of `texts`, shape (text, 384).

        Texts with the same number of tokens run as one batch, so no time is spent on padding.
        """
        token_ids = [encoding.ids for encoding in self._tokenizer.encode_batch(list(texts))]
        lengths = np.array(list(map(len, token_ids)))
        embeddings = np.empty((len(texts), _EMBEDDING_DIMENSION), np.float32)
        for length in np.unique(lengths):
            same_length_indices = np.flatnonzero(lengths == length)
            for start in range(0, len(same_length_indices), _BATCH_SIZE):
                batch_indices = same_length_indices[start : start + _BATCH_SIZE]
                input_ids = np.array([token_ids[index] for index in batch_indices], np.int64)
                embeddings[batch_indices] = self._embed_batch(input_ids)
        return np.asarray(embeddings / np.linalg.norm(embeddings, axis=1, keepdims=True))

    def _embed_batch(self, input_ids: IntArray) -> Float32Array:
        """Return the mean token embedding, shape (text, 384), of the unpadded `input_ids`, shape (text, token)."""
        inputs = {
            "input_ids": input_ids,
            "attention_mask": np.ones_like(input_ids),
            "token_type_ids": np.zeros_like(input_ids),
        }
        token_embeddings = self._network.run(inputs)["last_hidden_state"]
        return np.asarray(token_embeddings.mean(axis=1))
