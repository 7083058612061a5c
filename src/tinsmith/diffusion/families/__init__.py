"""The families of image models. Each module here but `base` sets `FAMILY`, and is found by itself."""

import importlib
import pkgutil

from tinsmith.diffusion.families.base import Pipeline

FAMILIES: dict[str, type[Pipeline]] = {
    module.name: importlib.import_module(f"{__name__}.{module.name}").FAMILY
    for module in pkgutil.iter_modules(__path__)
    if module.name != "base"
}
FUSED_PARTS = {parts.source.__name__: parts for family in FAMILIES.values() if (parts := family.fused_parts)}
# By the class that a pipeline's model_index.json gives.
BY_CLASS = {name: family for family in FAMILIES.values() for name in family.pipeline_classes}
