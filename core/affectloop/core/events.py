"""The events on the bus.

docs/events.schema.json is generated from these classes. Their docstrings are its descriptions, which app authors read.
"""

from typing import Any, Literal, get_args

import msgspec

EVENT_VERSION = 1

Label = Literal["positive", "negative"]
Arousal = Literal["high", "low"]
Status = Literal["ok", "rejected"]
Reason = Literal[
    "warming_up",
    "signal_gap",
    "no_signal",
    "incomplete",
    "clock",
    "poor_signal",
    "artefact",
    "too_short",
    "interrupted",
    "untrained",
    "no_decoder",
    "overlap",
    "bad_segment",
    "mismatch",
    "processing_error",
]
TrialEnding = Literal["shown", "skipped", "blanked", "aborted"]
AlarmCode = Literal[
    "no_signal", "signal_gap", "clock", "montage", "marker", "stream", "recording", "no_decoder", "choice", "process"
]
AlarmCause = Literal["presenter_lost"]
Policy = Literal["steer", "similar", "explore", "sham"]
Role = Literal["calibration", "probe", "chosen"]
Choice = Literal["recommended", "late", "refused"]
Action = Literal["start", "pause", "skip", "blank", "note"]
HoldReason = Literal["start", "break", "pause", "tracker", "participant"]


class Event(msgspec.Struct, kw_only=True, tag_field="topic"):
    """The fields of every event. The bus sets them when it publishes the event.

    Attributes
    ----------
    version
        The version of the event format.
    session
        The session's id.
    seq
        The event's number in the session's journal, from 1. It is 0 for a topic that is not durable.
    simulated
        Whether the signal is simulated.
    """

    version: int = EVENT_VERSION
    session: str = ""
    seq: int = 0
    simulated: bool = False

    @property
    def topic(self) -> str:
        """The name under which events of this class are published."""
        return str(self.__struct_config__.tag)


class InitialModelReference(msgspec.Struct, frozen=True):
    """The model with which the decoder starts the session.

    `name` is the kind of model. `prior_participants` is the number of participants in its group prior; with 0, the
    model starts untrained. `sha256` is the hash of the session's model.npz.
    """

    name: str
    prior_participants: int
    sha256: str


class PlannedTrial(msgspec.Struct, frozen=True):
    """One trial of a presentation order: its image, the labels from the image's norms, and its block number.

    `role` is set only in a closed loop. The image of a "chosen" trial is a fallback, which is shown only if no usable
    recommendation arrives in time.
    """

    image: str
    label: Label | None = None
    arousal: Arousal | None = None
    block: int = 1
    role: Role | None = None


class Loop(msgspec.Struct, frozen=True):
    """The plan of a closed loop, which the presenter follows.

    `slots` are the planned trials, in order. `policy` is null while the session is blinded.
    """

    policy: Policy | None
    slots: list[PlannedTrial]


class Session(Event, kw_only=True, tag="session"):
    """A change of the session's state.

    On "started", `channels` gives the order of every per-channel list in other events, and `short_channels` names the
    short-separation channels among them. `model` is the initial model, and `loop` is the plan of a closed loop. In a
    replay, `origin` identifies the replayed recording, and is the same for all its replays.

    On "resumed", `last_trial` is the highest trial number that has been used, including trials whose events are lost.
    """

    state: Literal["started", "warming_up", "ready", "ended", "resumed"]
    participant: str | None = None
    channels: list[str] = []
    short_channels: list[str] = []
    model: InitialModelReference | None = None
    origin: str | None = None
    loop: Loop | None = None
    last_trial: int | None = None


class TrialEvent(Event, kw_only=True):
    """The fields that are known at a trial's onset, and that its later events repeat.

    Attributes
    ----------
    trial
        The trial's number.
    onset_s
        The onset in seconds since the first sample, or None if there was no sample.
    image, label, arousal
        The values from the onset marker.
    """

    trial: int
    onset_s: float | None
    image: str | None = None
    label: Label | None = None
    arousal: Arousal | None = None


class Trial(TrialEvent, kw_only=True, tag="trial"):
    """The start of a trial, caused by an onset marker.

    `onset_s` is in seconds since the first sample, and `arrived_s` is the time that the signal had reached when the
    marker arrived. Both are null if there was no sample. `marker` is the marker's text, and `clock_offset_s` is the
    correction that was added to its timestamp.
    """

    marker: str
    clock_offset_s: float
    arrived_s: float | None


class Outcome(TrialEvent, kw_only=True):
    """The fields of a trial's result or rejection.

    Attributes
    ----------
    status
        Whether the trial has a result.
    reason, detail
        The cause of a rejection, as a code and as a sentence.
    quality
        The fraction of long channels that were good.
    """

    status: Status = "ok"
    reason: Reason | None = None
    detail: str | None = None
    quality: float | None = None


class Epoch(Outcome, kw_only=True, tag="epoch"):
    """A trial's preprocessed signal in µM, or its rejection with a `reason` and a `detail`.

    `hbo` and `hbr` have 34 rows, 0.5 s apart from 5 s before the onset, and one column per channel. `features` has the
    mean HbO of every channel in the first 4 s window after the onset, then in the second, then in the third. `filled`
    names the bad channels, whose values were interpolated from other channels. `quality` is the fraction of long
    channels that were good.
    """

    filled: list[str] = []
    features: list[float] = []
    hbo: list[list[float]] = []
    hbr: list[list[float]] = []


class Reliability(msgspec.Struct, frozen=True):
    """The decoder's balanced accuracy on this participant's earlier labelled trials.

    Each of those `trials` was predicted before the model learned from it. `accuracy` is null until both labels have
    occurred. `low` and `high` bound its 95% confidence interval, and `above_chance` is true if `low` exceeds 0.5.
    """

    trials: int
    accuracy: float | None
    low: float
    high: float
    above_chance: bool


class Valence(Outcome, kw_only=True, tag="valence"):
    """A trial's outcome: a prediction, or a rejection with a `reason` and a `detail`. Each trial has exactly one.

    `p_positive` is the probability of positive valence at even prior odds, and `p_high_arousal` is that of high
    arousal. Both are null for a rejected trial. `onset_s` is in seconds since the first sample, and `quality` is the
    fraction of long channels that were good. `latency_ms` is the time from the arrival of the trial's last sample until
    this event was written to the journal.
    """

    p_positive: float | None = None
    p_high_arousal: float | None = None
    reliability: Reliability | None = None
    model: str
    latency_ms: float = 0.0


class Order(Event, kw_only=True, tag="order"):
    """The presentation order, which a presenter sends when it joins the session.

    `slots` are the planned trials, numbered from `first_trial`. The presenter begins with trial number `start_at`.
    `notes` list its assumptions about the images' norms.
    """

    paradigm: str
    seed: int
    first_trial: int
    start_at: int
    slots: list[PlannedTrial]
    notes: list[str] = []

    @property
    def last_trial(self) -> int:
        """The number of the last planned trial."""
        return self.first_trial + len(self.slots) - 1

    def get_slot(self, trial: int) -> PlannedTrial | None:
        """Return the plan for the trial with the number `trial`, or None if this order does not include it."""
        if self.first_trial <= trial <= self.last_trial:
            return self.slots[trial - self.first_trial]
        return None


class Fixation(msgspec.Struct, frozen=True):
    """One fixation on a trial's image.

    `start_s` is in seconds since the image's onset. `x` and `y` are in pixels of the image file, from its top left
    corner.
    """

    start_s: float
    duration_s: float
    x: float
    y: float


class Viewing(Event, kw_only=True, tag="viewing"):
    """The presenter's report on a finished trial.

    `ending` says how the presentation ended, and `shown_s` how long the image was visible. `triggered` says whether a
    fixation on the central cross started the image; it is null without a gaze trigger. `label` is derived from `rating`
    if the paradigm uses ratings as labels. `size_px` and `px_per_degree` are in pixels of the image file, and
    `drift_px` is in screen pixels.

    In a closed loop's "chosen" trial, `choice` is "recommended" if the recommended image was shown. The planned image
    was shown instead if the recommendation was "late", or if the presenter could not show its image ("refused").
    """

    trial: int
    image: str
    ending: TrialEnding
    shown_s: float = 0.0
    dropped_frames: int = 0
    triggered: bool | None = None
    rating: int | None = None
    label: Label | None = None
    size_px: tuple[int, int] | None = None
    px_per_degree: float | None = None
    drift_px: tuple[float, float] | None = None
    fixations: list[Fixation] = []
    role: Role | None = None
    choice: Choice | None = None


class Hold(Event, kw_only=True, tag="hold"):
    """The presenter is waiting for a person or for the eye tracker's calibration. A null `reason` ends the wait."""

    reason: HoldReason | None


class Recommendation(Event, kw_only=True, tag="recommendation"):
    """The image that a closed loop recommends for the trial with the number `trial`.

    `reason` explains the choice. `valence` and `valence_sd` are the posterior mean and standard deviation of the
    image's valence for this participant, on the scale from -1 to 1. These three and `policy` are null in a blinded
    session.
    """

    trial: int
    image: str
    policy: Policy | None = None
    reason: str | None = None
    valence: float | None = None
    valence_sd: float | None = None


class Unblinding(Event, kw_only=True, tag="unblinding"):
    """The policy and the unredacted recommendations of a blinded session.

    It is sent at the session's end, if the plan is complete.
    """

    policy: Policy
    recommendations: list[Recommendation]


class Command(Event, kw_only=True, tag="command"):
    """An operator's note, or an operator's instruction to the presenter.

    The bus drops a command whose `id` it has published before. `time_s` is the signal's time when the command arrived,
    in seconds since the first sample.
    """

    id: str
    action: Action
    text: str = ""
    time_s: float | None = None


class Alarm(Event, kw_only=True, tag="alarm"):
    """A condition that needs the operator's attention.

    `message` describes the condition and its remedy, and may be reworded in any release. `cause` identifies the
    condition where `code` is too general for a program to act on. Otherwise it is absent.
    """

    code: AlarmCode
    message: str
    cause: AlarmCause | msgspec.UnsetType = msgspec.UNSET


class Signal(Event, kw_only=True, tag="signal"):
    """Causally filtered haemoglobin changes in µM, for drawing traces.

    `time_s` is in seconds since the first sample. `hbo` and `hbr` have one row per sample and one column per channel. A
    value is null where the channel has no valid signal.
    """

    time_s: list[float]
    hbo: list[list[float | None]]
    hbr: list[list[float | None]]


QUALITY_WINDOW_S = 10.0  # the duration that a `Quality` event covers, and the engine's interval between two


class Quality(Event, kw_only=True, tag="quality"):
    """Each channel's scalp coupling over the 10 s before `time_s`.

    `sci` is the scalp coupling index, `peak_power` is the peak spectral power in the cardiac band, and `good` says
    whether the channel passes the quality criteria. `warm_up_left_s` is the remaining warm-up time.
    """

    time_s: float
    sci: list[float]
    peak_power: list[float]
    good: list[bool]
    warm_up_left_s: float


class Glance(Event, kw_only=True, tag="glance"):
    """The current gaze position on a trial's image.

    `x` and `y` are fractions of the image's width and height, from its top left corner.
    """

    trial: int
    x: float
    y: float


class Heartbeat(Event, kw_only=True, tag="heartbeat"):
    """A liveness signal, sent four times a second.

    `latest` has the last `seq` of each durable topic, so that a plain SUB socket can detect a lost event.
    """

    latest: dict[str, int]


DURABLE_TOPICS = (
    "session",
    "trial",
    "epoch",
    "valence",
    "recommendation",
    "alarm",
    "order",
    "viewing",
    "hold",
    "command",
    "unblinding",
)
LIVE_TOPICS = ("signal", "quality", "glance", "heartbeat")
_PerTrialEvent = Trial | Epoch | Valence | Recommendation | Viewing
_PublishedEvent = (
    Session | _PerTrialEvent | Alarm | Order | Hold | Command | Unblinding | Signal | Quality | Glance | Heartbeat
)
# The keys are the topics.
EVENT_CLASSES: dict[str, type[Event]] = {
    event_class.__struct_config__.tag: event_class for event_class in get_args(_PublishedEvent)
}

encode_json = msgspec.json.Encoder().encode
_event_decoder = msgspec.json.Decoder(_PublishedEvent)


def decode_event(payload: bytes) -> Event:
    """Decode the JSON `payload` into the class of its topic.

    Raises
    ------
    msgspec.DecodeError
        If `payload` is malformed, or is not an event of this release (`msgspec.ValidationError`).
    """
    event: Event = _event_decoder.decode(payload)
    return event


def json_schema() -> dict[str, Any]:
    """Return the JSON Schema of all events, as published in docs/events.schema.json."""
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", **msgspec.json.schema(_PublishedEvent)}


def copy_trial_fields(event: TrialEvent, base_class: type[TrialEvent]) -> dict[str, Any]:
    """Return the fields of `event` that `base_class` has, as keyword arguments for the same trial's next event.

    The fields of `Event` are left out, because the bus sets them.
    """
    field_names = [name for name in base_class.__struct_fields__ if name not in Event.__struct_fields__]
    return {name: getattr(event, name) for name in field_names}


def build_rejected_outcome(epoch: Epoch, model_name: str, reason: Reason, detail: str) -> Valence:
    """Build the outcome of a trial that gets no prediction.

    Parameters
    ----------
    epoch
        The trial's epoch.
    model_name
        The name of the decoder's model.
    reason, detail
        The cause of the rejection. An epoch that was itself rejected keeps its own cause.
    """
    fields = copy_trial_fields(epoch, Outcome)
    if epoch.status == "ok":
        fields.update(status="rejected", reason=reason, detail=detail)
    return Valence(**fields, model=model_name)
