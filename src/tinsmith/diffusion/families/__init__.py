"""The families of image models. Each module here but `base` sets `FAMILY`, and is found by itself."""

import importlib
import pkgutil

from tinsmith.diffusion.families.base import Pipeline
from tinsmith.errors import Phrase, UsageError

FAMILIES: dict[str, type[Pipeline]] = {
    module.name: importlib.import_module(f"{__name__}.{module.name}").FAMILY
    for module in pkgutil.iter_modules(__path__)
    if module.name != "base"
}
PATCHES = [family.patches for family in FAMILIES.values() if family.patches]


def family_of(name: str, class_name: str) -> type[Pipeline]:
    """The family of the pipeline `name`, by the class that its model_index.json gives."""
    known = {each: family for family in FAMILIES.values() for each in family.pipeline_classes}
    if class_name not in known:
        listed = ", ".join(f"{family.title} ({each})" for each, family in known.items())
        raise UsageError(f"{name} is a {class_name}", Phrase("give {model} a text-to-image pipeline of {}", listed))
    return known[class_name]
