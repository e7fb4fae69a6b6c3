"""The decoder models, by the name that `decoder.model` and `evaluate --model` take.

To add a model:

1. Write a module that defines `DEFINITION = ModelDefinition(...)`. `interface` states what the model must do.
2. Add its name and its module path to `MODEL_MODULES`.

Sessions, replay, evaluation, tuning and `--help` then accept the name.

`affectloop --help` imports this module, so it must not import NumPy, directly or through another module. That is why
the models are listed by module path and imported on demand.
"""

import importlib
from typing import TYPE_CHECKING

from affectloop.core.errors import SettingsError

if TYPE_CHECKING:
    from affectloop.decoder.models.interface import ModelDefinition

MODEL_MODULES = {
    "adaptive": "affectloop.decoder.models.adaptive",
    "paper": "affectloop.decoder.models.logistic_regression",
}
BASELINE_MODEL = "paper"  # an evaluation compares every other model with this one


def check_model_name(name: str) -> None:
    """Raise a `SettingsError` that lists the registered names, unless `name` is one of them."""
    if name not in MODEL_MODULES:
        known_names = ", ".join(MODEL_MODULES)
        raise SettingsError(f'Unknown decoder model "{name}". Choose from {known_names}.')


def load_model_definition(name: str) -> ModelDefinition:
    """Import the module of a registered model and return its definition.

    Parameters
    ----------
    name
        A key of `MODEL_MODULES`.

    Raises
    ------
    SettingsError
        If `name` is not registered.
    """
    check_model_name(name)
    module = importlib.import_module(MODEL_MODULES[name])
    definition: ModelDefinition = module.DEFINITION
    return definition
