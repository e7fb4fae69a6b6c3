"""Fetch pretrained model files from Hugging Face or a local directory, verify them, and cache them.

The SHA-256 of each file is pinned, because the shipped heads are valid only for the weights they were trained on.
"""

import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from platformdirs import user_cache_path

from affectloop.core.errors import ModelError
from affectloop.core.io.atomic_write import write_atomically

GRAPH_VERSION = 1  # part of the cached file's name: increment it when the output of onnx_builder.py changes


class PretrainedFile(NamedTuple):
    """A file in a Hugging Face repository, and its expected SHA-256 in hexadecimal."""

    repository: str
    file_name: str
    sha256: str


RESNET50_WEIGHTS = PretrainedFile(
    "timm/resnet50.a1_in1k", "model.safetensors", "773525d5821de224f8f30c33377b7a795d7863e08522698200d3217d3f2a41bb"
)
VGG16_WEIGHTS = PretrainedFile(
    "timm/vgg16.tv_in1k", "model.safetensors", "57b026918159a6bf9faf8405c3a551903768e7138989d9c6224a14227203fad8"
)
IMAGENET_LABELS = PretrainedFile(
    "microsoft/resnet-50", "config.json", "a1be0f56d516d0b55f9844ce0fbfe5fb359195cba6c6c102d41ae6c202c84d5e"
)
SBERT_MODEL = PretrainedFile(
    "Xenova/all-MiniLM-L6-v2", "onnx/model.onnx", "759c3cd2b7fe7e93933ad23c4c9181b7396442a2ed746ec7c1d46192c469c46e"
)
SBERT_TOKENIZER = PretrainedFile(
    "Xenova/all-MiniLM-L6-v2", "tokenizer.json", "da0e79933b9ed51798a3ae27893d3c5fa4a201126cef75586296df9b4d2c62a0"
)


def fetch_cached_model(
    source: PretrainedFile, models_directory: str | None, convert: Callable[[Path], bytes] | None = None
) -> Path:
    """Return the path of `source` in the user's cache. If it is not there yet, fetch, verify and cache it.

    Parameters
    ----------
    source
        The file. A download can be as large as 550 MB.
    models_directory
        A directory with the original files as `<owner>/<model>/<file>`. If it is given, nothing is downloaded.
    convert
        Converts the original file to the bytes of an ONNX model, which are cached instead of the original.

    Raises
    ------
    ModelError
        If the original is unavailable or has another SHA-256, or the cache cannot be written.
    """
    suffix = f".{GRAPH_VERSION}.onnx" if convert else Path(source.file_name).suffix
    model_name = Path(source.repository).name
    cached_path = user_cache_path("affectloop") / f"{model_name}-{source.sha256[:12]}{suffix}"
    if cached_path.exists():
        return cached_path
    from rich.console import Console

    original_path = _find_local_file(source, Path(models_directory)) if models_directory else _download_from_hub(source)
    try:
        with Console(stderr=True).status(f"Preparing {source.repository}, once"):
            _verify_digest(source, original_path)
            cached_path.parent.mkdir(parents=True, exist_ok=True)
            with write_atomically(cached_path) as temporary_path:
                content = convert(original_path) if convert else original_path.read_bytes()
                temporary_path.write_bytes(content)
    except OSError as error:
        raise ModelError(
            f"Cannot copy {original_path} into {cached_path.parent}: {error.strerror}. Free some disk space there."
        ) from error
    return cached_path


def _verify_digest(source: PretrainedFile, path: Path) -> None:
    """Raise a `ModelError` unless the file at `path` has the SHA-256 of `source`."""
    with path.open("rb") as file:
        actual_sha256 = hashlib.file_digest(file, "sha256").hexdigest()
    if actual_sha256 != source.sha256:
        raise ModelError(
            f"{path} has the SHA-256 {actual_sha256}, but {source.file_name} of {source.repository} must have "
            f"{source.sha256}, and other weights would give invalid results. Delete the file and download it again."
        )


def _find_local_file(source: PretrainedFile, models_directory: Path) -> Path:
    path = models_directory / source.repository / source.file_name
    if not path.is_file():
        raise ModelError(
            f"retrieval.models has no {path}. On a machine with internet, run `hf download {source.repository} "
            f"{source.file_name} --local-dir {source.repository}`, and copy that directory into {models_directory}."
        )
    return path


def _download_from_hub(source: PretrainedFile) -> Path:
    from huggingface_hub import hf_hub_download

    try:
        return Path(hf_hub_download(source.repository, source.file_name))  # shows its own progress bar
    except Exception as error:  # huggingface_hub, its HTTP client and the file system raise unrelated types
        raise ModelError(
            f"Cannot download {source.file_name} of {source.repository} from Hugging Face ({type(error).__name__}). "
            "Connect this machine once, or set retrieval.models in lab.toml to a directory that has it."
        ) from error
