import csv
import json

import numpy as np
import pytest
from PIL import Image, ImageDraw
from scipy.stats import wasserstein_distance_nd
from sklearn.metrics import roc_auc_score

from affectloop.console.workflows import saliency_evaluation
from affectloop.core.config.settings import RetrievalSettings
from affectloop.core.errors import AffectloopError
from affectloop.core.images.fixations import compute_fixation_map
from affectloop.core.images.image_set import open_image
from affectloop.retrieval.models.image_encoder import ImageEncoder
from affectloop.retrieval.models.saliency_maps import compute_density
from affectloop.retrieval.saliency.fixation_dataset import split_dataset
from affectloop.retrieval.saliency.map_export import export_saliency_maps
from affectloop.retrieval.saliency.metrics import score_saliency_map
from affectloop.stimulus.analysis.loaders import EMOD_FIXATIONS_FILE_NAME, read_emod_fixations
from tests.support.cli_runner import wait_for_output
from tests.support.synthetic_images import draw_disc_image, make_saliency_scoring_case

pytestmark = pytest.mark.filterwarnings("ignore:invalid escape sequence")  # from POT, if it has no cached bytecode


def test_metrics_except_emd_equal_pysaliency(references):
    predicted, points, other_image_points, baseline = make_saliency_scoring_case()
    scores = score_saliency_map(predicted, points, 8, other_image_points, baseline)
    expected = references["saliency"]
    assert {name: scores[name] for name in expected} == pytest.approx(expected, rel=1e-5)


def test_borji_auc_with_tied_values_equals_scikit_learn():
    predicted, points, other_image_points, baseline = make_saliency_scoring_case()
    predicted = predicted.round(1) + 0.01
    columns, rows = points.astype(int).T
    values = np.concatenate([predicted[rows, columns], predicted.ravel()])
    is_fixated = np.arange(len(values)) < len(points)
    scores = score_saliency_map(predicted, points, 8, other_image_points, baseline)
    assert scores["auc_borji"] == pytest.approx(roc_auc_score(is_fixated, values), abs=1e-12)


def test_earth_movers_distance_equals_scipy():
    predicted, points, other_image_points, baseline = make_saliency_scoring_case()
    # Cropped to exactly 3 × 5 cells of 32 pixels.
    predicted = predicted[:96]
    baseline = baseline[:96]
    observed = compute_fixation_map(points, (160, 96), 8)
    cell_masses = [density.reshape(3, 32, 5, 32).sum(axis=(1, 3)).ravel() for density in (predicted, observed)]
    cell_coordinates = list(np.ndindex(3, 5))
    expected = wasserstein_distance_nd(cell_coordinates, cell_coordinates, *cell_masses)
    scores = score_saliency_map(predicted, points, 8, other_image_points, baseline)
    assert scores["emd"] == pytest.approx(expected, rel=1e-4)


def test_default_model_meets_targets_on_osie_test_set(data_directory):
    fixated_images, _ = saliency_evaluation.read_fixation_dataset(
        data_directory / "osie" / "images", [data_directory / "osie" / "fixations.csv"], None, None
    )
    test_images = split_dataset(fixated_images).test
    scores = saliency_evaluation.score_models(test_images, ["casnet-resnet"], RetrievalSettings())
    assert scores.pictures == 100
    assert scores.models["casnet-resnet"].mean["nss"] >= 3.3
    assert scores.models["casnet-resnet"].mean["cc"] >= 0.80
    assert scores.models[saliency_evaluation.BASELINE_MODEL_NAME].mean["nss"] < 1


def save_spot_image(path, x, y, size_px=(320, 240), colour="red"):
    """Save a grey image with one small disc at (`x`, `y`)."""
    image = Image.new("RGB", size_px, "grey")
    ImageDraw.Draw(image).circle((x, y), 14, fill=colour, outline="white", width=3)
    image.save(path)


@pytest.mark.parametrize("model_name", ["casnet-resnet", "casnet"])
def test_saliency_command_peaks_at_only_object(tmp_path, commands, model_name):
    save_spot_image(tmp_path / "wide.jpg", 250, 60)
    save_spot_image(tmp_path / "tall.png", 60, 330, (300, 420))
    commands.run("saliency", "wide.jpg", "tall.png", "--out", "maps", "--model", model_name)
    for stem, (width, height), (x, y) in (("wide", (320, 240), (250, 60)), ("tall", (300, 420), (60, 330))):
        density = np.load(tmp_path / "maps" / f"{stem}.npy")
        assert density.dtype == np.float32
        assert density.shape == (height, width)
        assert density.max() == 1
        assert np.unravel_index(density.argmax(), density.shape) == pytest.approx((y, x), abs=15)
        assert open_image(tmp_path / "maps" / f"{stem}.png").size == (width, height)


def test_export_overwrites_no_input_and_continues_after_unreadable_file(tmp_path):
    image_path = tmp_path / "a.png"
    draw_disc_image(0).save(image_path)
    (tmp_path / "b.jpg").write_text("text")
    original_bytes = image_path.read_bytes()
    for _ in range(2):
        report = export_saliency_maps([tmp_path / "b.jpg", image_path], tmp_path, RetrievalSettings())
        assert len(report.error_messages) == 1
    assert image_path.read_bytes() == original_bytes
    assert (tmp_path / "a.overlay.png").exists()


def test_export_rejects_images_with_same_stem(tmp_path):
    with pytest.raises(AffectloopError, match=r"both give a\.npy"):
        export_saliency_maps([tmp_path / "a.png", tmp_path / "a.jpg"], tmp_path / "out", RetrievalSettings())


@pytest.fixture
def offset_fixation_dataset(tmp_path):
    """Images of a spot with fixations 40 pixels below it, which no shipped model predicts and mirroring preserves."""
    image_directory = tmp_path / "images"
    image_directory.mkdir()
    rng = np.random.default_rng(0)
    rows = [("image", "x", "y")]
    for image_index in range(30):
        name = f"{image_index}.png"
        x, y = rng.integers(40, 180, 2)
        size_px = (260, 260) if image_index % 4 == 0 else (320, 240)
        save_spot_image(image_directory / name, x, y, size_px)
        points = rng.normal((x, y + 40), 4, (20, 2)).round(1)
        rows += [(name, *point) for point in points]
    fixations_path = tmp_path / "fixations.csv"
    with fixations_path.open("w", newline="") as file:
        csv.writer(file).writerows(rows)
    return image_directory, fixations_path


@pytest.mark.timeout(600)  # it takes three minutes on a slow machine that runs other tests
def test_trained_heads_outperform_shipped_head_on_their_dataset(
    tmp_path, commands, offset_fixation_dataset, monkeypatch
):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")  # with other tests running, torch's threads would mostly wait
    image_directory, fixations_path = offset_fixation_dataset
    dataset_arguments = [image_directory, "--fixations", fixations_path]
    training_process = commands.start("train", "saliency", *dataset_arguments, "--out", "heads", "--epochs", 10)
    wait_for_output(training_process, timeout_s=480)

    model_names = ["heads/casnet-resnet.onnx", "heads/n-casnet-resnet.onnx", "casnet-resnet"]
    model_arguments = [f"--model={name}" for name in model_names]
    output = commands.run("score-saliency", *dataset_arguments, "--held-out", "--json", *model_arguments)
    scores_by_model = json.loads(output)["models"]
    assert list(scores_by_model) == [*model_names, saliency_evaluation.BASELINE_MODEL_NAME]
    weighted_cc, unweighted_cc, shipped_cc = (scores_by_model[name]["mean"]["cc"] for name in model_names)
    assert weighted_cc > 0.6
    assert unweighted_cc > 0.6
    assert shipped_cc < 0.6

    encoder = ImageEncoder(RetrievalSettings(), tmp_path / "heads" / "casnet-resnet.onnx")
    [saliency_map] = encoder.predict_saliency([draw_disc_image(0, (100, 300))])  # a shape that training did not see
    assert np.isfinite(compute_density(saliency_map)).all()
    assert "never overwritten" in commands.run_expecting_error(
        "train", "saliency", *dataset_arguments, "--out", "heads"
    )


@pytest.mark.parametrize(
    ("rows", "expected_message"),
    [("0.png,0.5,0.4", "not as fractions"), ("0.png,100,400\n1.png,5,900", "outside"), ("other.png,9,9", '"other"')],
)
def test_fixations_that_do_not_fit_images_raise_error(offset_fixation_dataset, rows, expected_message):
    image_directory, fixations_path = offset_fixation_dataset
    fixations_path.write_text(f"image,x,y\n{rows}\n")
    with pytest.raises(AffectloopError, match=expected_message):
        saliency_evaluation.read_fixation_dataset(image_directory, [fixations_path], None, None)


def test_scoring_detects_preference_for_emotional_objects(tmp_path, commands, offset_fixation_dataset):
    image_directory, fixations_path = offset_fixation_dataset
    rows = ["image,sentiment,outline"]
    for path in sorted(image_directory.iterdir()):
        green_channel = np.asarray(open_image(path))[..., 1]
        y, x = np.argwhere(green_channel == 0).mean(axis=0).astype(int)  # the centre of the red spot
        rows.append(f"{path.name},negative,{x - 15} {y - 15} {x + 15} {y - 15} {x + 15} {y + 15} {x - 15} {y + 15}")
        rows.append(f"{path.name},neutral,220 210 250 210 250 235")
    (tmp_path / "objects.csv").write_text("\n".join(rows))
    arguments = ["--fixations", fixations_path, "--objects", "objects.csv", "--held-out", "--json"]
    scores = json.loads(commands.run("score-saliency", image_directory, *arguments))
    sentiment_effects = scores["models"]["casnet-resnet"]["emotion"]
    assert sentiment_effects["attention"]["negative"]["mean"] > 0.9
    assert sentiment_effects["attention"]["neutral"]["mean"] < 0.2
    assert sentiment_effects["anova"]["sentiment"]["p"] < 0.001


def test_scoring_uses_emod_fixations_and_outlines(data_directory, tmp_path):
    emod_directory = data_directory / "emod"
    emod_fixations = read_emod_fixations(emod_directory / EMOD_FIXATIONS_FILE_NAME)
    for seed, image_fixations in enumerate(emod_fixations[:4]):
        draw_disc_image(seed).save(tmp_path / image_fixations.image)  # substitutes, because the images are not public
    fixated_images, outlines = saliency_evaluation.read_fixation_dataset(tmp_path, [emod_directory], None, None)
    scores = saliency_evaluation.score_models(fixated_images, ["casnet-resnet"], RetrievalSettings(), outlines)
    sentiment_effects = scores.models["casnet-resnet"].emotion
    scored_object_count = sum(group.objects for group in sentiment_effects.attention.values())
    outline_count = sum(len(outlines[image.path.stem]) for image in fixated_images)
    assert scored_object_count == outline_count
