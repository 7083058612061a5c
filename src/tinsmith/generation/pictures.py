"""The pictures that a prompt asks about."""

from tinsmith.data.tokens.pictures import PictureTokens
from tinsmith.models.opening import ModelFiles
from tinsmith.models.sight.inputs import Features
from tinsmith.models.sight.tower import Tower
from tinsmith.precision import Precision


def features_of(pictures: PictureTokens, files: ModelFiles, precision: Precision) -> list[Features]:
    """By their numbers. The tower has left the memory afterwards."""
    tower = Tower(files, pictures.processor, precision.device, precision.dtype)
    with tower.loaded():
        return [tower.features(pictures.album.image(digest)) for digest in pictures.digests]
