import contextlib
import io
import json
import shutil
import sqlite3

import numpy as np
import pytest
from PIL import Image

from affectloop.core.config.settings import Settings
from affectloop.core.errors import AffectloopError
from affectloop.core.images.norms import read_norms
from affectloop.retrieval.library.indexing import index_directory
from affectloop.retrieval.library.valence_regression import ValenceRegressionModel
from affectloop.retrieval.library.writer import LibraryWriter
from affectloop.retrieval.query import Query
from affectloop.retrieval.service import OpenLibrary
from tests.support.cli_runner import wait_until
from tests.support.synthetic_images import draw_disc_image

EXIF_ORIENTATION_TAG = 0x0112
EXIF_ROTATE_CLOCKWISE = 6


@pytest.fixture
def image_directory(tmp_path):
    directory = tmp_path / "images"
    directory.mkdir()
    for seed, name in enumerate(["a.jpg", "b.png", "Dog 1.jpg"]):
        draw_disc_image(seed).save(directory / name)
    return directory


def test_second_run_processes_only_changed_files(tmp_path, image_directory):
    assert index_directory(image_directory, tmp_path / "library").added == 3
    with contextlib.closing(OpenLibrary(tmp_path / "library")) as library:
        initial_fingerprint = library.get_searcher().library.fingerprint
        assert index_directory(image_directory, tmp_path / "library").unchanged == 3
        assert library.get_searcher().library.fingerprint == initial_fingerprint
        (image_directory / "a.jpg").rename(image_directory / "renamed.jpg")
        (image_directory / "b.png").unlink()
        draw_disc_image(9).save(image_directory / "Dog 1.jpg")
        report = index_directory(image_directory, tmp_path / "library")
        assert (report.added, report.removed, report.pictures) == (2, 2, 2)
        assert len(library.get_searcher().library.is_present) == 4  # the renamed image was not analysed again
        assert [result.image for result in library.search(Query("renamed.jpg")).results] == ["Dog 1.jpg"]


def save_variants_of_first_image(directory):
    """Save the content of a.jpg with an EXIF rotation, in CMYK, and at 61 megapixels."""
    image = draw_disc_image(0)
    rotation_exif = Image.Exif()
    rotation_exif[EXIF_ORIENTATION_TAG] = EXIF_ROTATE_CLOCKWISE
    image.rotate(90, expand=True).save(directory / "rotated.jpg", exif=rotation_exif, quality=95)
    image.convert("CMYK").save(directory / "cmyk.jpg", quality=95)
    image.resize((9000, 6750)).save(directory / "huge.jpg")


def save_grey_and_transparent_images(directory):
    draw_disc_image(5).convert("L").save(directory / "grey.jpg")
    grey_pixels = np.asarray(draw_disc_image(6).convert("L"))
    Image.fromarray(grey_pixels.astype(np.uint16) * 257).save(directory / "grey16.png")
    Image.new("RGBA", (50, 50), (255, 0, 0, 0)).save(directory / "transparent.png")


def save_unreadable_files(directory):
    Image.new("1", (20000, 20000)).save(directory / "bomb.png")
    (directory / "truncated.jpg").write_bytes((directory / "a.jpg").read_bytes()[:2000])
    (directory / "empty.jpg").touch()
    (directory / "._a.jpg").write_text("macOS metadata")  # hidden, so it is not even listed


def save_duplicate_pixels_and_name(directory):
    Image.open(directory / "b.png").convert("RGBA").save(directory / "opaque.png")
    shutil.copy(directory / "a.jpg", directory / "copy of a.jpg")
    (directory / "more").mkdir()
    draw_disc_image(7).save(directory / "more" / "Dog 1.jpg")


def read_thumbnail_pixels(snapshot):
    """Return each image's thumbnail by name, resized to a common shape."""
    pixels_by_name = {}
    for name, row in snapshot.read_rows_by_name().items():
        thumbnail = Image.open(io.BytesIO(snapshot.read_thumbnail(row)))
        pixels_by_name[name] = np.asarray(thumbnail.resize((40, 30)), float)
    return pixels_by_name


def test_unusual_image_files_are_indexed_or_reported(tmp_path, image_directory):
    save_variants_of_first_image(image_directory)
    save_grey_and_transparent_images(image_directory)
    save_unreadable_files(image_directory)
    save_duplicate_pixels_and_name(image_directory)
    report = index_directory(image_directory, tmp_path / "library")
    assert set(report.broken) == {"bomb.png", "truncated.jpg", "empty.jpg"}
    assert report.duplicates == [["a.jpg", "copy of a.jpg"], ["b.png", "opaque.png"]]

    query = Query(upload=(image_directory / "copy of a.jpg").read_bytes(), rankers=("image",), k=99)
    with contextlib.closing(OpenLibrary(tmp_path / "library")) as library:
        results = library.search(query).results
        thumbnails = read_thumbnail_pixels(library.get_searcher().library)
    variant_names = {"rotated.jpg", "cmyk.jpg", "huge.jpg"}
    matching_names = {name for name, pixels in thumbnails.items() if np.abs(pixels - thumbnails["a.jpg"]).mean() < 2}
    assert matching_names == {"a.jpg", *variant_names}
    assert (thumbnails["transparent.png"] == 0).all()
    assert 0 < thumbnails["grey16.png"].mean() < 250
    other_names = {"b.png", "grey.jpg", "grey16.png", "transparent.png", "Dog 1.jpg", "more/Dog 1.jpg"}
    assert {result.image for result in results} == other_names | variant_names
    assert np.isfinite([result.score for result in results]).all()


@pytest.mark.linux  # a symbolic link needs a privilege on Windows
def test_dangling_link_is_listed_as_broken(tmp_path, image_directory):
    (image_directory / "dangling.jpg").symlink_to(image_directory / "nowhere")
    assert list(index_directory(image_directory, tmp_path / "library").broken) == ["dangling.jpg"]


def test_caption_comes_from_table_then_norms_then_imagenet_and_persists(tmp_path, image_directory):
    (tmp_path / "norms.csv").write_text("Theme,Valence_mean,Arousal_mean\nDog 1,7,4\nA,1,4\nGone 2,4,4\n")
    (tmp_path / "captions.csv").write_text("Image;Caption\nA.JPG;=a burning house, at night\n")
    report = index_directory(
        image_directory,
        tmp_path / "library",
        norms_path=tmp_path / "norms.csv",
        captions_path=tmp_path / "captions.csv",
    )
    assert report.missing == ["Gone 2"]
    index_directory(image_directory, tmp_path / "library")
    with contextlib.closing(OpenLibrary(tmp_path / "library")) as library:
        fire_result, *_ = library.search(Query(text="fire")).results
        dog_result, unrated_result, _ = library.search(Query(valence=1)).results
    assert (fire_result.image, fire_result.caption, fire_result.valence) == ("a.jpg", "=a burning house, at night", -1)
    assert (dog_result.caption, dog_result.source, dog_result.valence) == ("Dog", "norms", 1)
    assert (unrated_result.source, unrated_result.caption.count(", ")) == ("content", 2)


def test_iaps_description_is_split_into_words(tmp_path):
    (tmp_path / "norms.txt").write_text("desc\tIAPS\tvalmn\taromn\nAttackDog\t1525\t3.1\t6.5\n")
    assert read_norms(tmp_path / "norms.txt")["1525"].description == "Attack Dog"


def count_committed_images(library_directory):
    """Return the number of images in the catalogue, or 0 if it cannot be read yet."""
    uri = f"{(library_directory / 'library.sqlite').as_uri()}?mode=ro"
    try:
        with contextlib.closing(sqlite3.connect(uri, uri=True)) as database:
            [(image_count,)] = database.execute("SELECT count(*) FROM pictures")
    except sqlite3.Error:
        return 0
    return image_count


def test_killed_run_resumes_with_consistent_rows(tmp_path, image_directory, commands):
    for seed in range(10, 70):
        draw_disc_image(seed).save(image_directory / f"{seed}.jpg")
    first_process = commands.start("index", image_directory, "--library", "library")
    wait_until(lambda: count_committed_images(tmp_path / "library") or first_process.poll() is not None, 120)
    first_process.kill()
    first_process.wait()

    resumed_report = json.loads(commands.run("index", image_directory, "--library", "library", "--json"))
    assert resumed_report["unchanged"] > 0
    assert resumed_report["unchanged"] + resumed_report["added"] == 63
    assert resumed_report["pictures"] == 63
    reencoded_path = tmp_path / "reencoded.jpg"
    with contextlib.closing(OpenLibrary(tmp_path / "library")) as library:
        for name in ("10.jpg", "40.jpg", "69.jpg", "b.png"):
            # Re-encoding changes the digests, so the search must find the image by its stored features.
            Image.open(image_directory / name).save(reencoded_path, quality=98)
            results = library.search(Query(upload=reencoded_path.read_bytes(), feeling=0)).results
            assert results[0].image == name


def test_invalid_input_raises_error_and_creates_no_library(tmp_path, image_directory):
    with pytest.raises(AffectloopError, match="not a library"):
        index_directory(image_directory, image_directory)
    assert len(list(image_directory.iterdir())) == 3
    with pytest.raises(AffectloopError, match="There are no images"):
        index_directory(tmp_path / "absent", tmp_path / "library")
    (tmp_path / "norms.csv").write_text("Theme,Valence_mean\nCat 1,7\n")
    with pytest.raises(AffectloopError, match="names no image"):
        index_directory(image_directory, tmp_path / "library", norms_path=tmp_path / "norms.csv")
    assert not (tmp_path / "library").exists()


def test_incompatible_locked_or_damaged_library_raises_error(tmp_path, image_directory):
    library_directory = tmp_path / "library"
    index_directory(image_directory, library_directory)

    other_model_settings = Settings().apply_overrides({"retrieval": {"saliency": "casnet"}})
    with pytest.raises(AffectloopError, match="another model"):
        index_directory(image_directory, library_directory, other_model_settings)

    with (
        contextlib.closing(LibraryWriter(library_directory)),
        pytest.raises(AffectloopError, match="Another `affectloop index`"),
    ):
        index_directory(image_directory, library_directory)

    (library_directory / "plain.rows").write_bytes(b"truncated")
    with pytest.raises(AffectloopError, match="cut short"):
        index_directory(image_directory, library_directory)

    with contextlib.closing(sqlite3.connect(library_directory / "library.sqlite")) as database:
        database.execute("PRAGMA user_version = 99")
    with pytest.raises(AffectloopError, match="Upgrade"):
        index_directory(image_directory, library_directory)


def test_search_command_prints_json_without_query_image(tmp_path, image_directory, commands):
    commands.run("index", image_directory, "--library", "library")
    for image in (image_directory / "a.jpg", "a.jpg"):
        output = commands.run("search", "--library", "library", "--image", image, "--json")
        results = json.loads(output)["results"]
        assert {result["image"] for result in results} == {"b.png", "Dog 1.jpg"}
        assert results[0]["score"] >= results[1]["score"]
    assert "Cannot read" in commands.run_expecting_error("search", "--library", "library", "--image", "absent.jpg")
    assert "no library" in commands.run_expecting_error("search", "--library", "absent", "--image", "a.jpg")


def test_trained_valence_model_predicts_held_out_ratings(tmp_path, commands):
    image_directory = tmp_path / "images"
    image_directory.mkdir()
    black_image = Image.new("RGB", (400, 300), "black")
    rows = ["image,valence,description"]
    for seed in range(24):
        is_dark = seed % 2 == 1
        image = Image.blend(draw_disc_image(seed), black_image, 0.85 if is_dark else 0.0)
        image.save(image_directory / f"{seed}.jpg")
        rating = 2 if is_dark else 8
        rows.append(f"{seed}.jpg,{rating},theme{seed}")
    (tmp_path / "norms.csv").write_text("\n".join(rows))
    (tmp_path / "lab.toml").write_text("[stimulus]\nnorms_scale = [1, 9]\n")
    commands.run("train", "valence", image_directory, "--norms", "norms.csv", "--out", "valence.npz")
    assert ValenceRegressionModel.read(tmp_path / "valence.npz").error_sd < 0.6  # predicting the mean gives 0.75
