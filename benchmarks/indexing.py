"""Time indexing against the paper's two networks, and time the other operations on image files."""

import functools
import shutil
import tempfile
from pathlib import Path

import numpy as np

from affectloop.retrieval.models import pretrained_weights
from affectloop.retrieval.models.backbones import RESNET50, VGG16
from benchmarks.harness import (
    format_duration,
    measure_median_s,
    print_header,
    print_row,
    print_targets,
    run_command,
    time_call,
)
from benchmarks.search_latency import start_http_server
from tests.support.paths import DATA_DIRECTORY

IMAGE_PATHS = sorted((DATA_DIRECTORY / "osie" / "images").glob("*.jpg"))


def time_paper_networks():
    """Return the seconds per image of VGG-16 at 800×600 and 400×300, plus ResNet-50 at 224×224.

    They run with ONNX Runtime's defaults, and the time excludes decoding the image.
    """
    import onnxruntime  # after affectloop, which turns its telemetry off

    total_s = 0.0
    for backbone, shape in ((VGG16, (600, 800)), (RESNET50, (224, 224))):
        backbone.load_network(None, "cpu")  # creates the cached ONNX file
        model_path = pretrained_weights.fetch_cached_model(backbone.weights, None, bytes)
        session = onnxruntime.InferenceSession(model_path, providers=["CPUExecutionProvider"])
        inputs = {"pixels": np.random.default_rng(0).integers(256, size=(1, *shape, 3), dtype=np.uint8)}
        session.run(None, inputs)  # warm-up
        durations_s = []
        for _ in range(4):
            elapsed_s, _ = time_call(session.run, None, inputs)
            durations_s.append(elapsed_s)
        total_s += np.median(durations_s)
    return total_s


def copy_images(directory, image_count):
    """Return a subdirectory of `directory` with the first `image_count` images, which the first call copies."""
    image_directory = directory / str(image_count)
    if not image_directory.exists():
        image_directory.mkdir()
        for path in IMAGE_PATHS[:image_count]:
            shutil.copy(path, image_directory)
    return image_directory


def measure_commands(directory, baseline_s):
    """Print the times of `index` and `saliency` in `directory`, and return the speedup of indexing 600 images."""

    def measure_command(row_name, image_count, command_name, *options):
        image_directory = copy_images(directory, image_count)
        elapsed_s, _ = time_call(run_command, command_name, image_directory, *options, "--device", "cpu", cwd=directory)
        speedup = baseline_s * image_count / elapsed_s
        print_row(row_name, format_duration(elapsed_s), format_duration(elapsed_s / image_count), f"{speedup:,.1f}")
        return speedup

    print_header("With start-up", "In all", "A picture", "Times faster")
    measure_command("`index`, 60 pictures", 60, "index", "--library", "library-60")
    indexing_speedup = measure_command("`index`, 600 pictures", 600, "index", "--library", "library-600")
    measure_command("The same again", 600, "index", "--library", "library-600")
    for image_count in (6, 60):
        measure_command(f"`saliency`, {image_count} pictures", image_count, "saliency", "--out", "maps")
    return indexing_speedup


def measure_http_requests(library_directory):
    print_header("Over HTTP", "Time")
    with start_http_server("serve", library_directory) as server:
        for resource in ("thumbnail", "saliency"):
            request_resource = functools.partial(server.send_request, f"/pictures/{IMAGE_PATHS[0].name}/{resource}")
            elapsed_s = measure_median_s(request_resource)
            print_row(f"A library picture's {resource}", format_duration(elapsed_s))
        elapsed_s = measure_median_s(lambda: server.send_request("/saliency", IMAGE_PATHS[-1].read_bytes()))
        print_row("An upload's saliency", format_duration(elapsed_s))


def main():
    baseline_s = time_paper_networks()
    print(f"The paper's networks take {format_duration(baseline_s)} a picture.")
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = Path(temporary_directory)
        speedup = measure_commands(directory, baseline_s)
        measure_http_requests(directory / "library-600")
    print_targets(
        ("Indexing 10 times as fast as the paper's networks", f"{speedup:.1f}", speedup >= 10),
        ("The aim of indexing 20 times as fast", f"{speedup:.1f}", speedup >= 20),
    )


if __name__ == "__main__":
    main()
