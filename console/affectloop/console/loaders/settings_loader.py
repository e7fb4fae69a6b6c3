"""Loading a settings file, with the checks that need a package other than `core`."""

from pathlib import Path

from affectloop.core.config.settings import Settings, load_settings
from affectloop.core.errors import SettingsError
from affectloop.decoder import check_model_name


def load_checked_settings(path: Path | None) -> Settings:
    """Load the settings and check that `decoder.model` is a registered model.

    Parameters
    ----------
    path
        The TOML file, or None for the defaults.

    Raises
    ------
    SettingsError
        If the file cannot be read or has an invalid key or value.
    """
    settings = load_settings(path)
    try:
        check_model_name(settings.decoder.model)
    except SettingsError as error:
        raise SettingsError(f"{path}: decoder.model is invalid. {error}") from error
    return settings
