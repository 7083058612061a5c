"""From an image's own colours to sRGB, by its ICC profile or by the codes of ITU-T H.273 that a HEIC file may have."""

import functools
import io
from contextlib import suppress
from typing import Any

import numpy as np
from PIL import Image, ImageCms, ImageFilter

_HDR_TRANSFERS = (16, 18)  # PQ and HLG
# From linear light in these primaries to that in sRGB's.
_TO_SRGB = {
    9: ((1.6605, -0.5876, -0.0728), (-0.1246, 1.1329, -0.0083), (-0.0182, -0.1006, 1.1187)),  # BT.2020
    12: ((1.2249, -0.2249, 0.0), (-0.0421, 1.0421, 0.0), (-0.0196, -0.0786, 1.0983)),  # Display P3
}
_TABLE_SIDE = 52  # every fifth of the 256 levels


def is_hdr(info: dict[Any, Any]) -> bool:
    """Whether the file holds no ordinary picture. An iPhone's HDR photo is an ordinary one, with a gain map."""
    return info.get("nclx_profile", {}).get("transfer_characteristics") in _HDR_TRANSFERS


def in_srgb(image: Image.Image, info: dict[Any, Any]) -> Image.Image:
    """In the mode RGB. `info` is the file's, as Pillow gives it."""
    opaque = image.convert("CMYK" if image.mode == "CMYK" else "L" if image.mode in ("1", "L", "LA") else "RGB")
    if profile := info.get("icc_profile"):
        with suppress(ImageCms.PyCMSError, OSError):  # viewers too ignore a profile that is damaged or does not fit
            source, target = ImageCms.ImageCmsProfile(io.BytesIO(profile)), ImageCms.createProfile("sRGB")
            opaque = ImageCms.profileToProfile(opaque, source, target, outputMode="RGB") or opaque
    elif (primaries := info.get("nclx_profile", {}).get("color_primaries")) in _TO_SRGB:
        opaque = opaque.convert("RGB").filter(_table(primaries))
    return opaque.convert("RGB")


@functools.cache
def _table(primaries: int) -> ImageFilter.Color3DLUT:
    """With sRGB's curve on both sides. Red changes fastest in Pillow's tables."""
    levels = np.linspace(0, 1, _TABLE_SIDE)
    linear = np.where(levels <= 0.04045, levels / 12.92, ((levels + 0.055) / 1.055) ** 2.4)
    colours = np.stack(np.meshgrid(linear, linear, linear, indexing="ij")[::-1], -1)
    light = (colours @ np.array(_TO_SRGB[primaries]).T).clip(0, 1)
    table: Any = np.where(light <= 0.0031308, 12.92 * light, 1.055 * light ** (1 / 2.4) - 0.055)
    return ImageFilter.Color3DLUT(_TABLE_SIDE, table.astype(np.float32))
