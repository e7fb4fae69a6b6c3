from affectloop.console.workflows.image_library import format_search_results
from affectloop.retrieval import Results
from affectloop.retrieval.query import Result


def test_search_table_aligns_columns_and_escapes_control_characters():
    results = [
        Result("a.jpg", 0.5, {}, valence=0.25, valence_sd=0.37, source="norms", caption="a dog\x1b[2J"),
        Result("two\nlines.png", -0.25, {}, valence=-1.0, valence_sd=0.5, source="content", caption="x" * 70),
    ]
    table = format_search_results(Results(results, valence=None, trials=1200, simulated=True))
    assert table.splitlines() == [
        "image           score   valence               caption",
        r"a.jpg           0.500   +0.25 ±0.37 norms     a dog\x1b[2J",
        r"two\nlines.png  -0.250  -1.00 ±0.50 content   " + "x" * 60,
        "With 1,200 SIMULATED decoded trials.",
    ]
