import csv

import numpy as np
import pytest
from PIL import Image

from affectloop.core.config.settings import NormsColumns, Settings, StimulusSettings
from affectloop.core.errors import ImageError, TableError
from affectloop.core.images.image_set import map_image_files_by_key, read_image_set
from affectloop.core.images.norms import read_norms
from affectloop.stimulus.environment_checks import load_configured_image_set
from tests.support.workbooks import TABLE_FORMATS, save_table, write_workbook

NAPS_HEADER = [
    ["", "", "Women", *[""] * 5, "Men", *[""] * 5, "All", *[""] * 5],
    ["", "", *["Valence", "", "Av/Ap", "", "Arousal", ""] * 3],
    ["ID", "Description", *["M", "SD"] * 9],
]
NAPS_ROW = ["Animals_001_h", "Dead Stork", 2, 1, 4, 1, 8, 1, 4, 1, 4, 1, 6, 1, 3, 1, 4, 1, 7, 1]


def write_images(directory, *names):
    for name in names:
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (4, 4)).save(directory / name)
    return directory


def read_valences(tmp_path, files, rows):
    """Return the valence by image name on the scale of -1 to 1, and the image set."""
    directory = write_images(tmp_path / "images", *files)
    norms_path = save_table(tmp_path, [["image", "valence"], *rows], "utf-8")
    image_set = read_image_set(directory, norms_path, (-1, 1))
    return {image.name: image.valence for image in image_set.images}, image_set


@pytest.mark.parametrize("file_format", TABLE_FORMATS)
def test_norms_are_read_from_every_format_that_excel_saves(tmp_path, file_format):
    rows = [["Étude 3"], ["image", "valence", "arousal", "description"], ["Tür.jpg", 7, 3, "Café"], [1050, 3, 5, ""]]
    norms = read_norms(save_table(tmp_path, rows, file_format), (1, 9))
    assert norms == {"tür": ("Tür.jpg", 0.5, -0.5, "Café"), "1050": ("1050", -0.5, 0, "")}
    assert norms.notes == []


def test_scale_setting_overrides_inferred_scale(tmp_path):
    path = save_table(tmp_path, [["Theme", "Valence_mean", "Arousal_mean"], ["a", 3, 5]], "utf-8")
    configured = read_norms(path, (1, 5))
    assert configured["a"].valence == 0
    assert configured["a"].arousal == 1
    assert "stimulus.norms_scale, 1 to 5" in configured.notes[0]
    inferred = read_image_set(write_images(tmp_path, "a.jpg"), path)
    assert inferred.images[0].valence == pytest.approx(-1 / 3)
    assert "OASIS, which rates from 1 to 7, so that scale is assumed" in inferred.list_problems()[0]


def test_rating_outside_inferred_scale_raises_error_that_names_setting(tmp_path):
    with pytest.raises(TableError, match=r"8 is outside the scale of 1 to 7.*stimulus\.norms_scale"):
        read_norms(save_table(tmp_path, [["Theme", "Valence_mean"], ["a", 8]], "utf-8"))


def test_columns_of_two_formats_require_norms_columns_setting(tmp_path):
    path = save_table(tmp_path, [["Theme", "Valence_mean", "IAPS", "valmn"], ["a", 3, 1, 3]], "utf-8")
    with pytest.raises(TableError, match=r"IAPS.*OASIS.*stimulus\.norms_columns"):
        read_norms(path)
    assert read_norms(path, None, NormsColumns(valence="valmn"))["1"].valence == -0.5


@pytest.mark.parametrize("file_format", TABLE_FORMATS)
@pytest.mark.parametrize("title_rows", [[], [["Table 1"], [""]]])
def test_naps_three_row_header_selects_means_of_all_raters(tmp_path, file_format, title_rows):
    path = save_table(tmp_path, [*title_rows, *NAPS_HEADER, NAPS_ROW], file_format)
    assert read_norms(path) == {"animals_001_h": ("Animals_001_h", -0.5, 0.5, "Dead Stork")}
    columns = NormsColumns(valence="Women Valence M", arousal="Women Arousal M")
    women_norm = read_norms(path, None, columns)["animals_001_h"]
    assert women_norm.valence == -0.75
    assert women_norm.arousal == 0.75


def test_naps_header_with_vertically_merged_cells_is_read(tmp_path):
    header = [["ID", "Description", *NAPS_HEADER[0][2:]], NAPS_HEADER[1], ["", "", *NAPS_HEADER[2][2:]]]
    path = write_workbook(tmp_path / "a.xlsx", [*header, NAPS_ROW])
    assert read_norms(path) == {"animals_001_h": ("Animals_001_h", -0.5, 0.5, "Dead Stork")}


def test_header_with_empty_top_left_cell_keeps_column_names_apart(tmp_path):
    path = tmp_path / "norms.csv"
    path.write_text(
        ",,,All,,,\nCategory,ID,Description,Valence,,Arousal,\n,,,M,SD,M,SD\nFaces,Faces_001_h,man,7,1,5,1\n"
    )
    assert read_norms(path) == {"faces_001_h": ("Faces_001_h", 0.5, 0.0, "man")}


def test_real_emomadrid_workbook_is_read_on_its_scale(data_directory):
    norms = read_norms(data_directory / "formats" / "norms-emomadrid.xlsx")
    assert len(norms) == 1073
    assert norms["em0001"].valence == pytest.approx(-1.14925 / 2, abs=1e-5)
    assert norms["em0001"].arousal == pytest.approx(0.44203 / 2, abs=1e-5)


def test_real_oasis_ratings_by_gender_give_published_overall_means(data_directory):
    norms = read_norms(data_directory / "formats" / "norms-oasis-by-gender.csv")
    with (data_directory / "oasis" / "OASIS.csv").open(newline="", encoding="utf-8-sig") as file:
        expected = {row["Theme"].strip().lower(): (float(row["Valence_mean"]) - 4) / 3 for row in csv.DictReader(file)}
    assert np.mean([abs(norms[key].valence - valence) for key, valence in expected.items()]) < 0.005


def test_groups_of_raters_are_weighted_by_their_sizes(tmp_path):
    header = ["Theme", "Valence_mean_men", "Valence_N_men", "Valence_mean_women", "Valence_N_women"]
    path = save_table(tmp_path, [header, ["a", 1, 10, 7, 30]], "utf-8")
    assert read_norms(path)["a"].valence == 0.5


def test_configured_columns_are_used_and_require_scale(tmp_path):
    path = save_table(tmp_path, [["Theme", "Valence_mean", "Own val", "Own aro"], ["a", 2, 75, 25]], "utf-8")
    columns = NormsColumns("theme", "Own val", "OWN ARO")
    with pytest.raises(TableError, match=r"stimulus\.norms_scale"):
        read_norms(path, None, columns)
    directory = write_images(tmp_path, "a.jpg")
    stimulus = StimulusSettings(pictures=str(directory), norms=str(path), norms_scale=(0, 100), norms_columns=columns)
    (image,) = load_configured_image_set(Settings(stimulus=stimulus)).images
    assert (image.valence, image.arousal) == (0.5, -0.5)
    for invalid_columns in (NormsColumns(valence="Other"), NormsColumns(arousal="Other"), NormsColumns(image="Other")):
        with pytest.raises(TableError, match=r'"Other".*stimulus\.norms_columns'):
            read_norms(path, (0, 100), invalid_columns)


@pytest.mark.parametrize("prefix", ["", "./", "C:\\Study\\Stimuli\\"])
def test_images_with_same_name_in_two_directories_get_separate_norms(tmp_path, prefix):
    rows = [[f"{prefix}pos/01.jpg", 1], [f"{prefix}NEG\\01", -1], [f"{prefix}neg/02.jpg", -0.5]]
    valences, image_set = read_valences(tmp_path, ["pos/01.jpg", "neg/01.png", "neg/02.jpg"], rows)
    assert valences == {"pos/01.jpg": 1, "neg/01.png": -1, "02.jpg": -0.5}
    assert image_set.list_problems() == []
    assert set(map_image_files_by_key(tmp_path / "images")) == {"pos/01", "neg/01", "02"}


def test_row_of_missing_image_does_not_match_same_name_in_other_directory(tmp_path):
    valences, image_set = read_valences(tmp_path, ["pos/02.jpg", "neg/01.jpg"], [["pos/01.jpg", 1], ["pos/02.jpg", 1]])
    assert valences == {"02.jpg": 1}
    assert image_set.missing == ["pos/01.jpg"]
    assert image_set.unrated == ["01.jpg"]


def test_table_paths_may_include_image_directory(tmp_path):
    valences, image_set = read_valences(tmp_path, ["01.jpg"], [["images/01.jpg", 1], ["other/01.jpg", -1]])
    assert valences == {"01.jpg": 1}
    assert image_set.missing == ["other/01.jpg"]


@pytest.mark.parametrize(
    ("files", "rows"),
    [(["pos/01.jpg", "neg/01.jpg"], [["01.jpg", 1]]), (["01.jpg"], [["pos/01.jpg", 1], ["neg/01.jpg", -1]])],
)
def test_name_that_matches_two_images_or_rows_raises_error(tmp_path, files, rows):
    with pytest.raises(ImageError, match="several files or rows"):
        read_valences(tmp_path, files, rows)


@pytest.mark.parametrize("mark", ".,")
def test_numbers_that_differ_in_trailing_zero_are_separate_images(tmp_path, mark):
    rows = [[f"2{mark}1", 1], [f"2{mark}10", -1], [f"3{mark}1", 0.5], [f"3{mark}10", -0.5]]
    valences, image_set = read_valences(tmp_path, ["2.1.jpg", "2.10.jpg", "3.1.jpg"], rows)
    assert valences == {"2.1.jpg": 1, "2.10.jpg": -1, "3.1.jpg": 0.5}
    assert image_set.missing == [f"3{mark}10"]


def test_trailing_zero_removed_by_spreadsheet_raises_error(tmp_path):
    with pytest.raises(TableError, match=r'"2\.1" 2 times and the image "2\.10" never'):
        read_valences(tmp_path, ["2.1.jpg", "2.10.jpg"], [["2.1", 1], ["2.1", -1]])


def test_rows_that_differ_in_suffix_are_separate_images(tmp_path):
    valences, image_set = read_valences(tmp_path, ["a.jpg"], [["a.jpg", 1], ["A", 0], ["a.png", -1]])
    assert valences == {"a.jpg": 0.5}
    assert image_set.missing == ["a.png"]
