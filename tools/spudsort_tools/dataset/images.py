"""Decode data set images with their EXIF orientation applied, at the lowest sufficient resolution."""

import warnings
from dataclasses import dataclass

import cv2
import numpy as np
from PIL import ExifTags, ImageOps, UnidentifiedImageError
from PIL import Image as Pillow

from spudsort.arrays import Image
from spudsort.errors import InputError
from spudsort.media.images import MAX_PHOTO_PIXELS, PILLOW_FORMATS, TRANSPARENCY_BACKGROUND_RGB

warnings.simplefilter("ignore", Pillow.DecompressionBombWarning)  # `decode_image` enforces MAX_PHOTO_PIXELS instead


@dataclass(frozen=True, slots=True)
class DecodedImage:
    image: Image  # greyscale or BGR; a JPEG may be decoded below `full_size`
    full_size: tuple[int, int]  # width and height of the upright image at full resolution
    exif_orientation: int


def decode_image(path: str, min_size_px: int, *, greyscale: bool = False) -> DecodedImage:
    """Decode the image at `path`. A JPEG is downscaled while decoding, but its longer edge not below `min_size_px`."""
    mode = "L" if greyscale else "RGB"
    try:
        with Pillow.open(path, formats=PILLOW_FORMATS) as file:
            width, height = file.size
            if width * height > MAX_PHOTO_PIXELS:
                raise ValueError(f"{width}×{height} exceeds the limit of {MAX_PHOTO_PIXELS // 10**6} million pixels")
            scale = min_size_px / max(width, height)
            file.draft(mode, (max(int(width * scale), 1), max(int(height * scale), 1)))
            orientation = file.getexif().get(ExifTags.Base.Orientation, 1)
            ImageOps.exif_transpose(file, in_place=True)
            opaque_image: Pillow.Image = file
            if file.has_transparency_data:
                background = Pillow.new("RGBA", file.size, TRANSPARENCY_BACKGROUND_RGB)
                opaque_image = Pillow.alpha_composite(background, file.convert("RGBA"))
            pixels = np.asarray(opaque_image.convert(mode))
    except (OSError, ValueError, SyntaxError, Pillow.DecompressionBombError) as error:
        cause = "the format is not JPEG, PNG, BMP, TIFF or WebP" if isinstance(error, UnidentifiedImageError) else error
        raise InputError(
            f"{path}: cannot be read as an image ({cause}), so the file is skipped. Save the image again."
        ) from error
    is_transposed = (pixels.shape[1] > pixels.shape[0]) != (width > height) and orientation in (5, 6, 7, 8)
    image = pixels if greyscale else cv2.cvtColor(pixels, cv2.COLOR_RGB2BGR)
    return DecodedImage(image, (height, width) if is_transposed else (width, height), orientation)


def load_resized_image(path: str, size_px: int) -> Image:
    """Return the BGR image at `path`, resized so that its longer edge is `size_px`."""
    decoded = decode_image(path, size_px)
    output_size = [max(round(edge_px * size_px / max(decoded.full_size)), 1) for edge_px in decoded.full_size]
    is_downscaling = max(decoded.image.shape) > size_px
    return cv2.resize(decoded.image, output_size, interpolation=cv2.INTER_AREA if is_downscaling else cv2.INTER_LINEAR)
