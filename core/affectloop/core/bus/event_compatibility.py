"""Decoding of a newer server's events that `events.decode_event` rejects. docs/events.md states the rule."""

from types import NoneType
from typing import Any, Literal, Union, get_args, get_origin

import msgspec

from affectloop.core.errors import BusError
from affectloop.core.events import EVENT_CLASSES, EVENT_VERSION, Event


class IncompatibleEventError(BusError):
    """An event of a known topic lacks a required field, or has a field of another type.

    Attributes
    ----------
    seq
        The event's sequence number.
    """

    seq: int


def decode_newer_event(payload: bytes) -> Event | IncompatibleEventError | None:
    """Decode an event, and keep each unknown enumerated value as the string that was sent.

    Parameters
    ----------
    payload
        The event's JSON.

    Returns
    -------
    Event, IncompatibleEventError or None
        None for an unknown topic. An error is returned, so that the caller can raise it in the order of the events.
    """
    fields = msgspec.json.decode(payload, type=dict[str, Any])
    event_class = EVENT_CLASSES.get(fields.get("topic", ""))
    if event_class is None:
        return None
    try:
        event: Event = _convert_value(fields, event_class)
    except msgspec.ValidationError as cause:
        error = IncompatibleEventError(
            f'Cannot decode the "{fields["topic"]}" event with seq {fields.get("seq")}: {cause}. It has event version '
            f"{fields.get('version')}, and this client has version {EVENT_VERSION}. Install the client from the "
            "server's version of affectloop."
        )
        error.seq = fields.get("seq", 0)
        return error
    return event


def _convert_value(value: Any, annotation: Any) -> Any:
    """Convert as `msgspec.convert` does, but accept any string where `annotation` has a `Literal`."""
    try:
        return msgspec.convert(value, annotation)
    except msgspec.ValidationError:
        origin = get_origin(annotation)
        arguments = [argument for argument in get_args(annotation) if argument not in (NoneType, msgspec.UnsetType)]
        if origin is Literal and isinstance(value, str):
            return value
        if origin is Union and len(arguments) == 1:
            return _convert_value(value, arguments[0])
        if origin is list and isinstance(value, list):
            return [_convert_value(item, arguments[0]) for item in value]
        if isinstance(annotation, msgspec.StructMeta) and isinstance(value, dict):
            return _convert_struct(value, annotation)
        raise


def _convert_struct(values: dict[str, Any], struct_class: Any) -> Any:
    """Build `struct_class` from `values`, converting each field with `_convert_value`. Unknown keys are ignored."""
    arguments = {}
    for field in msgspec.structs.fields(struct_class):
        if field.encode_name in values:
            try:
                arguments[field.name] = _convert_value(values[field.encode_name], field.type)
            except msgspec.ValidationError as error:
                raise msgspec.ValidationError(f"{error} in `{field.encode_name}`") from error
        elif field.required:
            raise msgspec.ValidationError(f"Missing required field `{field.encode_name}`")
    return struct_class(**arguments)
