import numpy as np
import pytest
from PIL import ExifTags, Image
from scipy.io import loadmat

from affectloop.core.errors import ImageError, TableError
from affectloop.core.images.image_set import open_image, read_image_set
from affectloop.core.images.norms import read_norms
from tests.support.virtual_display import write_two_colour_images

IAPS_TABLE_TEXT = (
    "International Affective Picture System\r\nTable 1\r\n\r\nAll subjects\r\n\r\n\r\n"
    "desc\tIAPS\tvalmn\tvalsd\taromn\tarosd\tdom1mn\tdom1sd\tdom2mn\tdom2sd\tset\\\r\n"
    "Made up\t2745\t9\t1\t1\t1\t.\t.\t.\t.\t1\\\r\n"
    "Made up\t2745.1\t2\t1\t.\t1\t.\t.\t.\t.\t1\\\r\n"
    "Made up\t2745.1\t4\t1\t7\t1\t.\t.\t.\t.\t2\r\n"
    "Unrated\t1000\t.\t.\t.\t.\t.\t.\t.\t.\t2\r\n"
)


def read_ratings(path, scale=None):
    return {key: (norm.valence, norm.arousal) for key, norm in read_norms(path, scale).items()}


def test_iaps_numbers_remain_text_and_repeated_image_gets_mean_rating(tmp_path):
    (tmp_path / "a.txt").write_bytes(IAPS_TABLE_TEXT.encode())
    decimal_comma_text = IAPS_TABLE_TEXT.replace("2745.1", "2745,10").replace("2745\t", "2745,0\t")
    (tmp_path / "b.txt").write_bytes(decimal_comma_text.encode())
    assert read_ratings(tmp_path / "a.txt") == {"2745": (1, -1), "2745.1": (-0.5, 0.5)}
    for name in ("2745.jpg", "2745.1.jpg"):
        Image.new("RGB", (4, 4)).save(tmp_path / name)
    for table in ("a.txt", "b.txt"):
        images = read_image_set(tmp_path, tmp_path / table).images
        assert [(image.name, image.valence, image.arousal) for image in images] == [
            ("2745.jpg", 1, -1),
            ("2745.1.jpg", -0.5, 0.5),
        ]


def test_oasis_images_get_rescaled_ratings(data_directory):
    oasis = read_image_set(data_directory / "oasis" / "images", data_directory / "oasis" / "OASIS.csv")
    assert len(oasis.images) == 698
    assert oasis.missing == []
    assert oasis.broken == []
    assert oasis.unrated == []
    assert oasis.images[0].valence == pytest.approx(0.2288, abs=1e-4)
    assert oasis.images[0].arousal == pytest.approx(-0.5512, abs=1e-4)


def test_emod_ratings_increase_with_pleasantness_and_arousal(data_directory):
    path = data_directory / "emod" / "allfindata1019_renamed.mat"
    published = loadmat(path)["allfindata1019"]
    happiness = published[:, 6]
    fear = published[:, 14]
    valence, arousal = np.transpose(list(read_ratings(path).values()))
    assert np.corrcoef(valence, happiness)[0, 1] > 0.8
    assert np.corrcoef(arousal, fear)[0, 1] > 0.4


def test_plain_table_requires_scale_that_contains_its_ratings(tmp_path):
    (tmp_path / "a.csv").write_text("Image;Valence\npictures\\Cat 1.JPG;7,0\n")
    assert read_ratings(tmp_path / "a.csv", (1, 9)) == {"pictures/cat 1": (0.5, None)}
    with pytest.raises(TableError, match=r"stimulus\.norms_scale"):
        read_ratings(tmp_path / "a.csv")
    with pytest.raises(TableError, match=r"line 2.*outside the scale of 1 to 5"):
        read_ratings(tmp_path / "a.csv", (1, 5))


def test_missing_broken_unrated_and_excluded_images_are_listed(tmp_path):
    directory = tmp_path / "set"
    norms = write_two_colour_images(directory, 7)
    (directory / "p0.png").unlink()
    truncated_content = (directory / "p1.png").read_bytes()[:200]
    (directory / "p1.png").write_bytes(truncated_content)
    (directory / "p2.png").rename(directory / "other.png")
    (directory / "p3.png").write_text("not an image")
    (tmp_path / "exclude.txt").write_text("# too much\n\nP4.JPG\n*5\n", "utf-8-sig")
    image_set = read_image_set(directory, norms, (1, 9), tmp_path / "exclude.txt")
    assert [image.name for image in image_set.images] == ["p6.png"]
    listed_names = [problem.partition(": ")[2] for problem in image_set.list_problems()]
    assert listed_names == ["p0.png, p2.png", "p1.png, p3.png", "other.png", "p4.png, p5.png"]
    (tmp_path / "exclude.txt").write_text("p44\n")
    with pytest.raises(ImageError, match='line 1: no image is called "p44"'):
        read_image_set(directory, norms, (1, 9), tmp_path / "exclude.txt")


def test_file_name_with_combining_accent_matches_its_norms(tmp_path):
    Image.new("RGB", (4, 4)).save(tmp_path / "Cafe\u0301.png")
    (tmp_path / "a.csv").write_text("image,valence\nCaf\xe9.png,7\n", "utf-8")
    image_set = read_image_set(tmp_path, tmp_path / "a.csv", (1, 9))
    assert [image.valence for image in image_set.images] == [0.5]
    assert image_set.list_problems() == []


def test_rotated_transparent_and_16_bit_images_are_converted_for_display(tmp_path):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6  # rotated by 90°
    Image.new("CMYK", (40, 20)).save(tmp_path / "a.jpg", exif=exif)
    Image.new("RGBA", (4, 4), (255, 255, 255, 0)).save(tmp_path / "b.png")
    Image.fromarray(np.full((4, 4), 0x8000, np.uint16)).save(tmp_path / "c.png")
    assert open_image(tmp_path / "a.jpg").size == (20, 40)
    assert open_image(tmp_path / "b.png").getpixel((0, 0)) == (0, 0, 0)
    assert open_image(tmp_path / "c.png").getpixel((0, 0)) == (128, 128, 128)
