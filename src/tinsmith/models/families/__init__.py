"""The families of language models. Each module here but `shared` and `spec` sets `FAMILY`, and is found by itself."""

import importlib
import pkgutil

from tinsmith.models.families.spec import Family

FAMILIES: list[Family] = [
    importlib.import_module(f"{__name__}.{module.name}").FAMILY
    for module in pkgutil.iter_modules(__path__)
    if module.name not in ("shared", "spec")
]


def family_of(model_type: str) -> Family:
    """The family of a text model's type. One that has no module gets the defaults."""
    return next((family for family in FAMILIES if model_type in family.model_types), Family((model_type,)))
