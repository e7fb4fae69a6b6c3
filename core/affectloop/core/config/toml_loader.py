"""Loading a hand-written TOML file (settings, paradigm or montage) into a struct, with errors that suggest a fix."""

import difflib
import re
import tomllib
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

import msgspec

from affectloop.core.config.validation_errors import ValidationFailure, parse_validation_error
from affectloop.core.errors import SettingsError

MAX_CHARACTERS = 1_000_000
# A double-quoted path such as "C:\temp" is valid TOML, but its \t would be read as a tab.
_WINDOWS_PATH_PATTERN = re.compile(r'^[^#\n"\']*"[A-Za-z]:\\[bfnrt]', re.MULTILINE)


def read_toml(path: Path) -> dict[str, Any]:
    """Parse the UTF-8 TOML file at `path`, which may have a byte order mark.

    Raises
    ------
    SettingsError
        If the file is unreadable, longer than `MAX_CHARACTERS` or invalid, or has a Windows path in double quotes.
    """
    try:
        with path.open(encoding="utf-8-sig") as file:
            text = file.read(MAX_CHARACTERS + 1)
    except OSError as error:
        raise SettingsError(f"Cannot read {path}: {error.strerror}. Check the path.") from error
    except UnicodeDecodeError as error:
        raise SettingsError(f"{path} is not UTF-8 text. Save it again with the encoding UTF-8.") from error
    if len(text) > MAX_CHARACTERS:
        raise SettingsError(f"{path} is larger than the 1 MB that settings may have. Check that it is the right file.")
    path_match = _WINDOWS_PATH_PATTERN.search(text)
    if path_match:
        line_number = text.count("\n", 0, path_match.end()) + 1
        raise SettingsError(
            f"{path}, line {line_number}: in double quotes, the backslash of a Windows path starts an escape sequence. "
            "Put the path in single quotes."
        )
    text = text.replace("\xa0", " ")  # text copied from a web page can have no-break spaces, which look like spaces
    try:
        return tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        raise SettingsError(
            f"{path} is not valid TOML: {error}. Write text in straight quotes, a Windows path in single quotes, "
            "true and false in lower case, and decimals with a point."
        ) from error


def convert_to_struct[S: msgspec.Struct](document: dict[str, Any], struct_type: type[S], origin: Path | str) -> S:
    """Validate a parsed TOML `document` and convert it to `struct_type`.

    Raises
    ------
    SettingsError
        For the first unknown key or invalid value. The message starts with `origin` and names the key.
    """
    try:
        return msgspec.convert(document, struct_type)
    except msgspec.ValidationError as error:
        failure = parse_validation_error(error)
        field_types = _collect_field_types(struct_type)
        if failure.unknown_field is not None:
            description = _describe_unknown_key(failure.path, failure.unknown_field, list(field_types))
        else:
            correction = _describe_correction(failure, field_types.get(failure.field_path))
            description = f"{failure.path or 'the file'} is invalid. {failure.description}. {correction}".rstrip()
        raise SettingsError(f"{origin}: {description}") from error


def _describe_unknown_key(table_path: str, field_name: str, known_keys: list[str]) -> str:
    """Name the unknown key, and suggest the same name in another section or else the most similar key."""
    key = f"{table_path}.{field_name}".lstrip(".")
    similar_keys = [known_key for known_key in known_keys if known_key.endswith(f".{field_name.lower()}")]
    if not similar_keys:
        similar_keys = difflib.get_close_matches(key.lower(), known_keys, n=1)
    suggestion = f"Did you mean {similar_keys[0]}?" if similar_keys else "docs/settings.md lists the settings."
    return f"there is no setting {key}. {suggestion}"


def _describe_correction(failure: ValidationFailure, field_type: Any) -> str:
    """Suggest how to correct an invalid value of a field of `field_type`, or return "" if there is no suggestion."""
    choices = _list_literal_choices(field_type)
    if failure.invalid_choice is not None and choices:
        similar_choices = difflib.get_close_matches(failure.invalid_choice.lower(), choices, n=1)
        suggestion = f"Did you mean {similar_choices[0]}? " if similar_choices else ""
        return f"{suggestion}Choose from {', '.join(choices)}."
    if failure.expected_type in ("int", "float", "bool") and failure.actual_type == "str":
        return "Write it without quotes."
    if failure.expected_type == "array" and failure.actual_type in ("str", "int"):
        return "Put it in square brackets."
    return ""


def _list_literal_choices(field_type: Any) -> list[str]:
    """Return the values of every `Literal` in `field_type`, including those inside unions and tuples."""
    if get_origin(field_type) is Literal:
        return [str(choice) for choice in get_args(field_type)]
    return [choice for type_argument in get_args(field_type) for choice in _list_literal_choices(type_argument)]


def _collect_field_types(struct_type: type[msgspec.Struct]) -> dict[str, Any]:
    """Return the type of each field of `struct_type` and of its nested structs, by dotted key."""
    field_types = {}
    for field in msgspec.structs.fields(struct_type):
        field_types[field.name] = field.type
        if isinstance(field.type, type) and issubclass(field.type, msgspec.Struct):
            for key, nested_type in _collect_field_types(field.type).items():
                field_types[f"{field.name}.{key}"] = nested_type
    return field_types
