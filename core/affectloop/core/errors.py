"""Errors that a user can act on. Each message says what was found, what was expected and what to do."""


class AffectloopError(Exception):
    """The base of every error that the command line shows without a traceback."""


class SettingsError(AffectloopError):
    """A settings file or a command-line option is invalid."""


class MontageError(AffectloopError):
    """The optode layout is unusable, or the signal's columns do not match it."""


class StreamError(AffectloopError):
    """An LSL stream is missing, ambiguous or unusable."""


class RecordingError(AffectloopError):
    """A recording cannot be read."""


class SessionError(AffectloopError):
    """A session directory cannot be written or read."""


class BusError(AffectloopError):
    """The event bus cannot be opened or reached."""


class TableError(AffectloopError):
    """A table of features, events or norms is malformed, or cannot be scored."""


class ModelError(AffectloopError):
    """A model file cannot be read, or does not match the signal."""


class ImageError(AffectloopError):
    """An image or an image set is unusable."""


class StimulusError(AffectloopError):
    """The presenter cannot use the display, the eye tracker or the session."""


class LibraryError(AffectloopError):
    """An image library cannot be written or read."""


class QueryError(AffectloopError):
    """A search query is invalid, or needs data that the library lacks."""


class NotFoundError(QueryError):
    """An image or a participant is unknown."""


class ClusterError(AffectloopError):
    """A Dask cluster cannot be reached or used."""


class ServerError(AffectloopError):
    """An HTTP server cannot be started."""
