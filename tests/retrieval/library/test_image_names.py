import contextlib
import json

import pytest

from affectloop.console.workflows.closed_loop_plan import list_usable_images
from affectloop.core.config.settings import load_settings
from affectloop.core.errors import TableError
from affectloop.core.images.image_set import read_image_set
from affectloop.retrieval.library.reader import LibrarySnapshot
from affectloop.retrieval.saliency.fixation_dataset import match_fixated_images, read_fixation_table
from affectloop.stimulus.analysis.loaders import match_outlines
from tests.support.synthetic_images import draw_disc_image
from tests.support.workbooks import save_table, write_workbook

VALENCES = {"pos/01.jpg": 1, "neg/01.jpg": -0.5, "2.1.jpg": 0.5, "2.10.jpg": 0}


@pytest.fixture
def image_directory(tmp_path):
    for seed, name in enumerate(VALENCES):
        path = tmp_path / "images" / name
        path.parent.mkdir(parents=True, exist_ok=True)
        draw_disc_image(seed).save(path)
    return tmp_path / "images"


def test_library_and_loop_distinguish_images_with_similar_names(tmp_path, image_directory, commands):
    norm_rows = [[name.removesuffix(".jpg"), 3 + 2 * valence] for name, valence in VALENCES.items()]
    write_workbook(tmp_path / "norms.xlsx", [["Theme", "Valence_mean"], *norm_rows])
    caption_rows = [[name, f"é {name}"] for name in VALENCES]
    captions_path = save_table(tmp_path, [["image", "caption"], *caption_rows], "cp1252")
    (tmp_path / "exclude.txt").write_text("pos/01\n2.10\n", "utf-16")
    (tmp_path / "lab.toml").write_text(
        "[stimulus]\nnorms = 'norms.xlsx'\nnorms_scale = [1, 5]\nexclude = 'exclude.txt'\n"
    )
    options = ["--library", "library", "--norms", "norms.xlsx", "--captions", captions_path, "--config", "lab.toml"]
    report = json.loads(commands.run("index", image_directory, *options, "--json"))
    assert report["ambiguous"] == []
    assert report["missing"] == []
    assert "stimulus.norms_scale, 1 to 5" in report["notes"][0]
    with contextlib.closing(LibrarySnapshot(tmp_path / "library")) as library:
        rows = library.read_rows_by_name()
        assert {name: library.valence[row] for name, row in rows.items()} == VALENCES
        entries = library.read_entries(list(rows.values()))
        assert [entry.caption for entry in entries] == [f"é {name}" for name in rows]
        assert set(rows) == {image.name for image in read_image_set(image_directory).images}
        actual_rows = [library.find_row(name) for name in ("D:\\x\\POS\\01", "2.10", "2,1", "01.jpg", "pos/2.2")]
        assert actual_rows == [rows["pos/01.jpg"], rows["2.10.jpg"], rows["2.1.jpg"], None, None]
        usable_images = list_usable_images(load_settings(tmp_path / "lab.toml"), library, -1)
        assert {image.name for image in usable_images} == {"neg/01.jpg", "2.1.jpg"}


def test_fixations_and_outlines_match_images_with_similar_names(tmp_path, image_directory):
    x_by_name = {name: x for x, name in enumerate(VALENCES, 2)}
    rows = [[name, x, 5, "neutral", f"{x} 0 9 0 9 9"] for name, x in x_by_name.items()]
    path = save_table(tmp_path, [["image", "x", "y", "sentiment", "outline"], *rows], "xlsx")
    fixated_images = match_fixated_images(image_directory, read_fixation_table(path, image_directory))
    outlines, _ = match_outlines(path, (image.fixations.image for image in fixated_images))
    expected_x = {image_directory / name: x for name, x in x_by_name.items()}
    fixation_x = {image.path: image.points[0, 0] for image in fixated_images}
    outline_x = {image.path: outlines[image.fixations.image][0].corners[0, 0] for image in fixated_images}
    assert fixation_x == expected_x
    assert outline_x == expected_x


def test_ambiguous_name_in_fixation_table_raises_error(tmp_path, image_directory):
    path = save_table(tmp_path, [["image", "x", "y"], ["01", 5, 5]], "utf-8")
    with pytest.raises(TableError, match="several files or rows"):
        read_fixation_table(path, image_directory)
