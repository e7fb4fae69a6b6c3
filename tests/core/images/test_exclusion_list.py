import pytest

from affectloop.core.errors import ImageError, TableError
from affectloop.core.images.exclusion_list import find_excluded_images
from affectloop.core.images.image_names import ImageIndex
from tests.support.workbooks import TABLE_FORMATS, save_table

NAMES = ["pos/01.jpg", "pos/old/02.jpg", "neg/01.jpg", "2.1.jpg", "2.10.jpg", "Tür [1].png", "snake 1.jpg"]
IMAGES = ImageIndex({f"/lab/images/{name}": name for name in NAMES})


def list_excluded_names(path, rated_names=()):
    exclusions = find_excluded_images(path, IMAGES, rated_names)
    return {image_path.removeprefix("/lab/images/") for image_path in exclusions.paths}


@pytest.mark.parametrize("file_format", TABLE_FORMATS)
def test_list_is_read_from_every_format_that_excel_saves(tmp_path, file_format):
    path = save_table(tmp_path, [["Image"], ["# trop dégoûtant"], ["Tür [1].png", ""], [2.1]], file_format)
    assert list_excluded_names(path) == {"Tür [1].png", "2.1.jpg"}


@pytest.mark.parametrize(
    ("entry", "expected"),
    [
        ("pos/01.jpg", {"pos/01.jpg"}),
        ("D:\\copy\\NEG\\01", {"neg/01.jpg"}),
        ("01.jpg", {"pos/01.jpg", "neg/01.jpg"}),
        ("2.10", {"2.10.jpg"}),
        ("pos/*", {"pos/01.jpg", "pos/old/02.jpg"}),
        ("pos/", {"pos/01.jpg", "pos/old/02.jpg"}),
        ("*nake*", {"snake 1.jpg"}),
        ("sn[ao]ke ?.jpg", {"snake 1.jpg"}),
        ("*2", {"pos/old/02.jpg"}),
    ],
)
def test_entry_excludes_exactly_matching_images(tmp_path, entry, expected):
    assert list_excluded_names(save_table(tmp_path, [[entry]], "utf-8")) == expected


def test_entry_must_match_file_or_rated_name(tmp_path):
    path = save_table(tmp_path, [["neg/02.jpg"]], "utf-8")
    assert list_excluded_names(path, ["neg/02.jpg"]) == set()
    with pytest.raises(ImageError, match=r'line 1: no image is called "neg/02\.jpg"'):
        list_excluded_names(path)


@pytest.mark.linux  # the file would not be sparse on Windows
def test_oversized_list_is_rejected_before_reading(tmp_path):
    with (tmp_path / "a.txt").open("wb") as file:
        file.truncate(5 * 10**9)
    with pytest.raises(TableError, match="larger than the 20 MB"):
        list_excluded_names(tmp_path / "a.txt")


def test_many_entries_match_many_images(tmp_path):
    names = [f"image-{number}-a.jpg" for number in range(30_000)]
    entries = [[f"*-{number}-*" if number % 4 else names[number]] for number in range(0, len(names), 2)]
    path = save_table(tmp_path, entries, "utf-8")
    images = ImageIndex({name: name for name in names})
    assert find_excluded_images(path, images).paths == set(names[::2])


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
def test_file_name_with_undecodable_bytes_is_matched(tmp_path, encoding):
    name = "Tür.jpg".encode(encoding).decode("ascii", "surrogateescape")
    path = save_table(tmp_path, [["Tür.jpg"]], "utf-8")
    assert find_excluded_images(path, ImageIndex({name: name})).paths == {name}
