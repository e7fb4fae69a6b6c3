"""Parsing msgspec's validation errors, which carry their details only as message text."""

import re
from dataclasses import dataclass

import msgspec


@dataclass(frozen=True)
class ValidationFailure:
    """The details of a `msgspec.ValidationError`. Those that do not apply to it are None.

    Attributes
    ----------
    description
        msgspec's message without the path.
    path
        The dotted path of the invalid value, such as "lsl.outlets[0]". Empty for the top level.
    unknown_field
        The key that the struct at `path` does not have.
    invalid_choice
        The value that is none of a `Literal`'s choices.
    expected_type, actual_type
        msgspec's names of the two types in a type mismatch. Of an expected union, the first member.
    """

    description: str
    path: str
    unknown_field: str | None = None
    invalid_choice: str | None = None
    expected_type: str | None = None
    actual_type: str | None = None

    @property
    def field_path(self) -> str:
        """`path` up to its first array or dictionary index."""
        return self.path.partition("[")[0]


def parse_validation_error(error: msgspec.ValidationError) -> ValidationFailure:
    """Extract the details from the message of `error`."""
    description, _, quoted_path = str(error).partition(" - at `$.")
    return ValidationFailure(
        description=description,
        path=quoted_path.rstrip("`"),
        unknown_field=_extract_group(r"unknown field `(.*)`", description),
        invalid_choice=_extract_group(r"^Invalid enum value '?(.*?)'?$", description),
        expected_type=_extract_group(r"^Expected `(\w+).*got `", description),
        actual_type=_extract_group(r"^Expected `.*got `(\w+)`", description),
    )


def _extract_group(pattern: str, text: str) -> str | None:
    """Return the first group of the first match of `pattern` in `text`, or None."""
    match = re.search(pattern, text)
    return match[1] if match else None
