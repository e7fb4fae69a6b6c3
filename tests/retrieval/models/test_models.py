import os
import shutil
import subprocess
import sys

import numpy as np
import pytest
from huggingface_hub import hf_hub_download

from affectloop.core.config.settings import SALIENCY_MODELS, RetrievalSettings
from affectloop.core.errors import ModelError
from affectloop.retrieval.models import pretrained_weights, runtime
from affectloop.retrieval.models.backbones import BACKBONES, RESNET50
from affectloop.retrieval.models.image_encoder import ImageEncoder, resolve_head_path
from affectloop.retrieval.models.sbert import SentenceEncoder
from tests.support.synthetic_images import SENTENCES, draw_disc_image, make_pattern_pixels


@pytest.mark.parametrize("backbone_name", BACKBONES)
def test_onnx_backbone_outputs_equal_timm(backbone_name, references):
    network = BACKBONES[backbone_name].load_network(None, runtime.choose_provider("auto"))
    outputs = network.run({"pixels": make_pattern_pixels()[None]})
    expected_outputs = references["trunks"][backbone_name]
    assert outputs.keys() == expected_outputs.keys()
    for name, expected in expected_outputs.items():
        np.testing.assert_allclose(outputs[name].ravel()[expected["at"]], expected["values"], rtol=1e-3, atol=1e-4)
        assert outputs[name].mean() == pytest.approx(expected["mean"], rel=1e-3)


def test_text_embeddings_equal_sentence_transformers(references):
    overlong_text = "word " * 5000
    embeddings = SentenceEncoder(RetrievalSettings()).embed_texts([*SENTENCES, overlong_text])
    np.testing.assert_allclose(embeddings[:3, :12], references["sentences"], atol=1e-5)


def test_batch_of_mixed_shapes_equals_single_image_outputs():
    encoder = ImageEncoder(RetrievalSettings(), resolve_head_path("casnet-resnet"))
    images = [
        draw_disc_image(0),
        draw_disc_image(1, (200, 400)),
        draw_disc_image(2),
        draw_disc_image(3, (2000, 3)),
        draw_disc_image(4, (1, 1)),
    ]
    for image, batch_output in zip(images, encoder.encode_images(images), strict=True):
        [single_output] = encoder.encode_images([image])
        np.testing.assert_allclose(batch_output.saliency, single_output.saliency, atol=1e-3)
        np.testing.assert_allclose(
            batch_output.compute_weighted_features(), single_output.compute_weighted_features(), atol=1e-3
        )
    assert RESNET50.prepare_pixels(images[1]).shape == (480, 224, 3)


def test_reported_provider_equals_loaded_provider():
    provider = runtime.choose_provider("auto")
    assert ImageEncoder(RetrievalSettings(), resolve_head_path("casnet-resnet")).provider == provider
    assert runtime.choose_provider("cpu") == "cpu"
    if provider == "cpu":
        with pytest.raises(ModelError, match="CUDA was asked for"):
            runtime.choose_provider("cuda")


def test_onnx_runtime_writes_no_telemetry_files(tmp_path):
    script = (
        "from affectloop.retrieval.models.runtime import SHIPPED_DIRECTORY, OnnxNetwork\n"
        "OnnxNetwork(SHIPPED_DIRECTORY / 'n-casnet-resnet.onnx', 'cpu')"
    )
    # The environment is not inherited, because ONNX Runtime disables its telemetry if a variable indicates CI.
    environment = {"HOME": str(tmp_path), "PYTHONPATH": os.pathsep.join(sys.path)}
    subprocess.run([sys.executable, "-c", script], env=environment, check=True)
    assert not list(tmp_path.iterdir())


def test_weights_from_models_directory_are_verified_and_cached(tmp_path, monkeypatch):
    source = pretrained_weights.SBERT_TOKENIZER
    original_path = hf_hub_download(source.repository, source.file_name)
    monkeypatch.setattr(pretrained_weights, "user_cache_path", lambda name: tmp_path / "cache")
    with pytest.raises(ModelError, match="hf download Xenova"):
        pretrained_weights.fetch_cached_model(source, str(tmp_path))

    local_path = tmp_path / source.repository / source.file_name
    local_path.parent.mkdir(parents=True)
    local_path.write_text("{}")
    with pytest.raises(ModelError, match="other weights"):
        pretrained_weights.fetch_cached_model(source, str(tmp_path))

    shutil.copyfile(original_path, local_path)
    cached_path = pretrained_weights.fetch_cached_model(source, str(tmp_path))
    local_path.unlink()
    assert pretrained_weights.fetch_cached_model(source, str(tmp_path)) == cached_path


def test_encoder_rejects_file_that_is_not_saliency_head(tmp_path):
    sentence_model_path = pretrained_weights.fetch_cached_model(pretrained_weights.SBERT_MODEL, None)
    with pytest.raises(ModelError, match="not a saliency head"):
        ImageEncoder(RetrievalSettings(), sentence_model_path)
    (tmp_path / "broken.onnx").write_bytes(b"no model")
    with pytest.raises(ModelError, match="Cannot load"):
        ImageEncoder(RetrievalSettings(), tmp_path / "broken.onnx")


def test_shipped_models_total_at_most_10_mb():
    assert all(resolve_head_path(name).parent == runtime.SHIPPED_DIRECTORY for name in SALIENCY_MODELS)
    assert sum(path.stat().st_size for path in runtime.SHIPPED_DIRECTORY.iterdir()) <= 10_000_000
