"""The query and the results of a search, which the command line, the Python API and the HTTP API share."""

from dataclasses import dataclass, field
from typing import Literal, get_args

from affectloop.core.errors import QueryError

RankerName = Literal["fusion", "iaps", "fnirs", "image", "text", "saliency"]
RANKERS: tuple[RankerName, ...] = get_args(RankerName)
DEFAULT_VALENCE_WEIGHT = 0.75  # chosen by `python -m benchmarks.ranking --tune`
MAX_RESULTS = 1000
MAX_TEXT_LENGTH = 2000
MAX_UPLOAD_BYTES = 50_000_000
_MAX_QUOTED_LENGTH = 60


@dataclass(frozen=True)
class Query:
    """A search request: one of `image`, `upload` and `text`, or a `valence`, or both.

    Attributes
    ----------
    image
        The name of an image in the library.
    upload
        The bytes of an image file.
    text
        A text to compare with the captions.
    valence
        The target valence, from -1 to 1. If None, the target is the valence of the query image.
    participant
        The id of the participant whose decoded trials count.
    pooled
        Whether the decoded trials of all participants count.
    gaze
        Whether the participant's fixations replace the predicted saliency, for the images that have some.
    rankers
        "fusion", or any of the other `RANKERS`, which are combined by reciprocal rank fusion. One string may hold
        several names, separated by "+" or ",".
    feeling
        The weight of valence in the fusion: 0 ranks by similarity alone, and 1 by valence alone.
    k
        The number of results.

    Raises
    ------
    QueryError
        If a field is out of range, or fields conflict.
    """

    image: str | None = None
    upload: bytes | None = field(default=None, repr=False)
    text: str | None = None
    valence: float | None = None
    participant: str | None = None
    pooled: bool = False
    gaze: bool = False
    rankers: tuple[str, ...] = ("fusion",)
    feeling: float = DEFAULT_VALENCE_WEIGHT
    k: int = 10

    def __post_init__(self) -> None:
        """Normalise `rankers` to distinct lower-case names, and validate all fields."""
        object.__setattr__(self, "rankers", _parse_ranker_names(self.rankers))
        self._validate_inputs()
        self._validate_ranges()
        self._validate_rankers()
        if self.gaze and self.participant is None:
            raise QueryError("gaze is true, and participant is not set. Name the participant whose fixations to use.")

    def _validate_inputs(self) -> None:
        """Require at most one of `image`, `upload` and `text`, of a valid size, and a `valence` if there is none."""
        input_descriptions = []
        if self.image is not None:
            input_descriptions.append(f"image={_format_value(self.image)}")
        if self.upload is not None:
            input_descriptions.append(f"upload ({len(self.upload):,} bytes)")
        if self.text is not None:
            input_descriptions.append(f"text={_format_value(self.text)}")
        if len(input_descriptions) > 1:
            inputs = " and ".join(input_descriptions)
            raise QueryError(f"Set only one of image, upload and text. The query has {inputs}.")
        if not input_descriptions and self.valence is None:
            raise QueryError("None of image, upload, text and valence is set. Set one of them to search by.")
        if self.text is not None:
            text_length = len(self.text.strip())
            if not 1 <= text_length <= MAX_TEXT_LENGTH:
                raise QueryError(
                    f"text must have 1 to {MAX_TEXT_LENGTH:,} characters apart from surrounding whitespace, "
                    f"but {_format_value(self.text)} has {text_length:,}."
                )
        if self.upload is not None and len(self.upload) > MAX_UPLOAD_BYTES:
            # "At least", because the command line reads only one byte beyond the limit.
            raise QueryError(
                f"upload must be an image file of at most {MAX_UPLOAD_BYTES // 10**6} MB, "
                f"but has at least {len(self.upload):,} bytes."
            )

    def _validate_ranges(self) -> None:
        if self.valence is not None and not -1 <= self.valence <= 1:
            raise QueryError(f"valence must be from -1 (unpleasant) to 1 (pleasant), but is {self.valence}.")
        if not 0 <= self.feeling <= 1:
            raise QueryError(f"feeling must be from 0 (similarity alone) to 1 (valence alone), but is {self.feeling}.")
        if not 1 <= self.k <= MAX_RESULTS:
            raise QueryError(f"k must be from 1 to {MAX_RESULTS:,} results, but is {self.k}.")

    def _validate_rankers(self) -> None:
        rankers = "+".join(self.rankers)
        if not self.rankers or not set(self.rankers) <= set(RANKERS):
            raise QueryError(f"rankers must be chosen from {', '.join(RANKERS)}, but is {_format_value(rankers)}.")
        if "fusion" in self.rankers and len(self.rankers) > 1:
            raise QueryError(
                f"rankers is {_format_value(rankers)}, but fusion already combines similarity and valence. "
                "Use fusion alone, or only the other rankers."
            )


def _parse_ranker_names(rankers: tuple[str, ...]) -> tuple[str, ...]:
    """Split each of `rankers` at "+" and ",", and return the distinct names in lower case and in order."""
    names = []
    for ranker_list in rankers:
        for name in ranker_list.replace("+", ",").split(","):
            names.append(name.strip().lower())
    return tuple(dict.fromkeys(names))


def _format_value(value: str) -> str:
    """Quote `value` for an error message, truncated, and with its unprintable characters escaped."""
    if len(value) > _MAX_QUOTED_LENGTH:
        value = value[:_MAX_QUOTED_LENGTH] + "..."
    return repr(value)


# The docstrings of `Result` and `Results` are published in /openapi.json, so they are Markdown.
@dataclass
class Result:
    """One image in the results of a search.

    - `image` is its name in the library, and `caption` its caption.
    - `score` is higher for a better match. `shares` are its components by name, and add up to it.
    - `valence`, from -1 to 1, and `valence_sd` are the mean and the standard deviation of its posterior valence.
    - `source` is the origin of its prior valence: "norms", or "content" for the estimate from its features.
    """

    image: str
    score: float
    shares: dict[str, float]
    valence: float
    valence_sd: float
    source: Literal["norms", "content"]
    caption: str


@dataclass
class Results:
    """The response to a query.

    - `results` are the images, best first, without the query image.
    - `valence` is the target valence of the search, if it had one.
    - `trials` is the number of decoded trials that counted, and `simulated` whether their participants are simulated.
    """

    results: list[Result]
    valence: float | None
    trials: int
    simulated: bool
