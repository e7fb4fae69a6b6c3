import json

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as formula
from matplotlib.path import Path as Polygon
from scipy import ndimage
from statsmodels.stats.anova import anova_lm

from affectloop.core.errors import TableError
from affectloop.core.images.fixations import ImageFixations, compute_fixation_map
from affectloop.stimulus.analysis.attention import ObjectScore, _compute_inside_mask, score_objects
from affectloop.stimulus.analysis.loaders import SENTIMENTS, match_outlines, read_outlines
from affectloop.stimulus.analysis.sentiment_statistics import compute_sentiment_effects


def test_emod_shows_emotion_prioritisation_effect(data_directory, commands):
    analysis = json.loads(commands.run("gaze", data_directory / "emod", "--json"))
    assert analysis["objects"] == 3626
    effects = analysis["effects"]
    means = [effects["attention"][sentiment]["mean"] for sentiment in SENTIMENTS]
    assert means == pytest.approx([0.78, 0.64, 0.79], abs=0.01)
    assert [contrast["p"] < 0.001 for contrast in effects["tukey"].values()] == [True, False, True]
    first_fractions = {sentiment: fractions[0] for sentiment, fractions in effects["first_fixations"].items()}
    assert first_fractions["neutral"] < first_fractions["negative"]
    assert first_fractions["neutral"] < first_fractions["positive"]


def test_fixation_map_equals_gaussian_blur_scaled_to_maximum_of_one():
    points = np.array([[30.0, 10], [30, 10], [70, 40]])
    columns, rows = points.astype(int).T
    fixation_counts = np.zeros((60, 100))
    np.add.at(fixation_counts, (rows, columns), 1)
    expected = ndimage.gaussian_filter(fixation_counts, 8, mode="constant", truncate=12)
    np.testing.assert_allclose(compute_fixation_map(points, (100, 60), 8), expected / expected.max(), atol=1e-9)


def test_object_score_is_map_maximum_inside_outline(tmp_path):
    path = tmp_path / "a.csv"
    path.write_text("Image;Sentiment;Outline\nA.JPG;Negative;0 0 40 0 40 40 0 40\na;neutral;31 0 90 0 90 40 31 40\n")
    outlines = match_outlines(path, ["a"]).outlines_by_key["a"]
    viewings = [np.array([[20.0, 20]]), np.array([[20.0, 20], [900, 900]])]
    containing_score, adjacent_score = score_objects(ImageFixations("a.jpg", (100, 60), 10.0, viewings), outlines)
    assert containing_score.attention == pytest.approx(1)
    assert containing_score.first_fixation_fractions == [1, 0, 0, 0, 0, 0]
    assert adjacent_score.attention == pytest.approx(np.exp(-(1.1**2) / 2))  # its edge is 1.1 σ from the fixations
    assert adjacent_score.first_fixation_fractions[0] == 0


def test_outline_with_too_few_corners_raises_error_naming_its_cell(tmp_path):
    path = tmp_path / "a.csv"
    path.write_text("image,sentiment,outline\na,neutral,0 0 40\n")
    with pytest.raises(TableError, match='line 2, column "outline"'):
        read_outlines(path)


def test_category_spellings_normalise_to_one_level(tmp_path):
    spellings = ["Caf\xe9 sign", "cafe\u0301  sign", "CAF\xc9 SIGN.", "\uff23af\xe9\xa0sign"]
    rows = "".join(f"a,Neutral.,0 0 9 0 4 8,{category}\n" for category in spellings)
    (tmp_path / "a.csv").write_text(f"image,sentiment,outline,category\n{rows}", "utf-8")
    outlines = match_outlines(tmp_path / "a.csv", ["a"]).outlines_by_key["a"]
    assert {(outline.sentiment, outline.category) for outline in outlines} == {("neutral", "Caf\xe9 sign")}


def test_inside_mask_equals_matplotlib():
    rng = np.random.default_rng(0)
    corners = rng.random((7, 2))
    points = rng.random((500, 2))
    angles = np.arctan2(*(corners - 0.5).T)
    corners = corners[np.argsort(angles)]  # so that the edges do not cross
    np.testing.assert_array_equal(_compute_inside_mask(points, corners), Polygon(corners).contains_points(points))


def test_anova_equals_statsmodels_type_two():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(
        {"sentiment": rng.choice(SENTIMENTS, 90), "category": rng.choice(list("abcd"), 90), "attention": rng.random(90)}
    )
    scores = [
        ObjectScore("", "", row.sentiment, row.category, row.attention, [0.0] * 6, 1) for row in frame.itertuples()
    ]
    terms = compute_sentiment_effects(scores).anova
    expected = anova_lm(formula.ols("attention ~ sentiment * category", frame).fit(), typ=2)
    np.testing.assert_allclose([(term.f, term.p) for term in terms.values()], expected[["F", "PR(>F)"]][:3])
