"""Pictures for a language model that is held without its towers.

processor.py  the model's own processor: which tokens a picture takes, and its pixels for the tower
tower.py      the towers alone: all that the whole model would hand to its text model for a picture
inputs.py     handing the same to the text model, for a batch
"""

from pathlib import Path

# In a row, picture number N stands as this plus N at each place that it takes. csrc/data/sample.h has the same.
FIRST_PICTURE = 1 << 30
# Beside an adapter, they say that it was trained on pictures.
PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json")


def processor_files_in(folder: Path) -> list[Path]:
    return [path for name in PROCESSOR_FILES if (path := folder / name).is_file()]
