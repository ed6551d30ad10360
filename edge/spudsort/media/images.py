"""Find, read and write photos."""

import mimetypes
import os
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import cv2
import numpy as np
import pillow_heif
from PIL import Image as Pillow
from PIL import ImageOps

from spudsort.arrays import Image
from spudsort.errors import InputError
from spudsort.files import translate_write_errors, write_file_atomically

WRITABLE_SUFFIXES = (".jpg", ".jpeg", ".png", ".bmp", ".tif", ".tiff", ".webp")
READABLE_SUFFIXES = (*WRITABLE_SUFFIXES, ".heic", ".heif")
# Cameras and browsers write these formats, but `mimetypes` recognizes them only on some systems.
OTHER_IMAGE_SUFFIXES = (".arw", ".avif", ".cr2", ".cr3", ".dng", ".jp2", ".jxl", ".nef", ".orf", ".raf", ".raw", ".rw2")
PILLOW_FORMATS = ("JPEG", "PNG", "BMP", "TIFF", "WEBP", "HEIF")
MAX_PHOTO_PIXELS = 120_000_000
MAX_WORKING_SIZE_PX = 2048  # the network never receives a larger image
TRANSPARENCY_BACKGROUND_RGB = (40, 40, 40)

pillow_heif.register_heif_opener()


@dataclass(frozen=True, slots=True)
class Photo:
    image: Image  # EXIF orientation applied, and downscaled to at most MAX_WORKING_SIZE_PX
    scale: float  # from pixels of `image` to pixels of the oriented original


def has_photo_suffix(path: Path) -> bool:
    return path.suffix.lower() in READABLE_SUFFIXES


def is_image_file(path: Path) -> bool:
    """Whether the suffix or the content of `path` is that of an image, even in a format that cannot be read."""
    media_type = mimetypes.guess_type(path.name)[0] or ""
    if has_photo_suffix(path) or path.suffix.lower() in OTHER_IMAGE_SUFFIXES or media_type.startswith("image/"):
        return True
    try:
        Pillow.open(path, formats=PILLOW_FORMATS).close()
    except Pillow.DecompressionBombError:
        return True
    except (OSError, ValueError):
        return False
    return True


def find_photos(path: Path, is_photo: Callable[[Path], bool] = has_photo_suffix) -> list[Path]:
    """Return `path` itself, or for a directory the files in and below it that are not hidden and pass `is_photo`.

    Broken links and unreadable directories are returned too, so that `read_photo` reports them.
    """
    if not path.is_dir():
        return [path]
    photo_paths: list[Path] = []
    for directory, subdirectories, names in os.walk(
        path, onerror=lambda error: photo_paths.append(Path(error.filename))
    ):
        subdirectories[:] = [name for name in subdirectories if not name.startswith(".")]
        files = (Path(directory, name) for name in names if not name.startswith("."))
        photo_paths.extend(file for file in files if (file.is_file() or not file.exists()) and is_photo(file))
    if not photo_paths:
        raise InputError(f"{path}: contains no photos. File names must end in {', '.join(READABLE_SUFFIXES)}.")
    return sorted(photo_paths)


def read_photo(path: Path) -> Photo:
    """Decode, orient and downscale the photo at `path`. Raises `InputError` if it is unreadable or too large."""
    size_error = InputError(
        f"{path}: is over the limit of {MAX_PHOTO_PIXELS // 10**6} million pixels. Save a smaller copy."
    )
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", Pillow.DecompressionBombWarning)
            with Pillow.open(path, formats=PILLOW_FORMATS) as file:
                if file.width * file.height > MAX_PHOTO_PIXELS:
                    raise size_error
                original_size_px = max(file.size)
                oriented_image = ImageOps.exif_transpose(_downscale_image(file)).convert("RGBA")
    except Pillow.DecompressionBombError as error:
        raise size_error from error
    except FileNotFoundError as error:
        raise InputError(f"{path}: there is no such photo or directory. Check the path.") from error
    except (OSError, ValueError, SyntaxError, EOFError, RuntimeError) as error:
        raise InputError(f"{path}: cannot be read as a photo ({error}). Save it again as JPEG or PNG.") from error
    opaque_image = Pillow.alpha_composite(
        Pillow.new("RGBA", oriented_image.size, TRANSPARENCY_BACKGROUND_RGB), oriented_image
    )
    return Photo(
        cv2.cvtColor(np.asarray(opaque_image), cv2.COLOR_RGBA2BGR), original_size_px / max(oriented_image.size)
    )


def _downscale_image(image: Pillow.Image) -> Pillow.Image:
    """Fit `image` within `WORKING_SIDE_PX`. Pillow's `thumbnail` would round a very thin image to no pixels."""
    if max(image.size) > MAX_WORKING_SIZE_PX * min(image.size):
        return image.resize((MAX_WORKING_SIZE_PX, 1) if image.width > image.height else (1, MAX_WORKING_SIZE_PX))
    image.thumbnail((MAX_WORKING_SIZE_PX, MAX_WORKING_SIZE_PX), Pillow.Resampling.BOX, reducing_gap=1)
    return image


def write_photo(path: Path, image: Image) -> None:
    if path.suffix.lower() not in WRITABLE_SUFFIXES:
        raise InputError(f"{path}: cannot be written in that format. End the name with .jpg or .png.")
    with translate_write_errors(path):
        write_file_atomically(path, cv2.imencode(path.suffix, image)[1].tobytes())


def encode_jpeg(image: Image, quality: int = 75) -> bytes:
    return cv2.imencode(".jpg", image, (cv2.IMWRITE_JPEG_QUALITY, quality))[1].tobytes()
