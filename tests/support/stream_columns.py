"""Column labels and stream descriptions as devices send them."""

from affectloop.acquisition.channels.column_mapping import map_columns
from affectloop.acquisition.records import Column, StreamHeader
from affectloop.core.config.settings import SourceSettings
from affectloop.core.montage import MontageLayout

ONE_CHANNEL_MONTAGE = MontageLayout("one", [(2, 1)], {}, {}).build_montage(30)


def map_labels(labels, montage=ONE_CHANNEL_MONTAGE, rate_hz=50.0, **settings):
    """Map a stream whose columns are `labels`, as strings or `Column`, with `settings` as the `[source]` section."""
    columns = tuple(Column(label) if isinstance(label, str) else label for label in labels)
    stream = StreamHeader(1, "signal", "Lab", columns, "NIRS", "float32", rate_hz, "LAB-PC")
    return map_columns(stream, montage, SourceSettings(**settings))


def build_xml(stream):
    """Return the LSL stream description of `stream`, with every element of each column."""
    channels = ""
    for column in stream.columns:
        elements = "".join(f"<{name}>{value}</{name}>" for name, value in column._asdict().items())
        channels += f"<channel>{elements}</channel>"
    return (
        f"<info><name>{stream.name}</name><type>{stream.type}</type><channel_count>{len(stream.columns)}"
        f"</channel_count><channel_format>{stream.format}</channel_format><nominal_srate>{stream.rate_hz}"
        f"</nominal_srate><desc><channels>{channels}</channels></desc></info>"
    )
