"""Save and load float weights as a pickle-free .npz file, keyed by layer name."""

import zipfile
from pathlib import Path

import keras
import numpy as np

from spudsort.errors import InputError
from spudsort.files import replace_atomically, translate_write_errors


def _get_named_weights(model: keras.Model) -> dict[str, keras.Variable]:
    return {f"{layer.name}.{weight.name}": weight for layer in model.layers for weight in layer.weights}


def save_weights(model: keras.Model, path: Path) -> None:
    """Write kernels as float16, and vectors as float32 because batch norm statistics need the wider range."""
    arrays = {
        name: weight.numpy().astype(np.float16 if weight.ndim > 1 else np.float32)
        for name, weight in _get_named_weights(model).items()
    }
    with translate_write_errors(path), replace_atomically(path) as temporary_path:
        np.savez_compressed(temporary_path, **arrays)


def load_weights(model: keras.Model, path: Path) -> None:
    """Assign the arrays in `path` to `model`. Raise InputError if the file is unreadable or does not match."""
    try:
        with np.load(path) as arrays:
            for name, weight in _get_named_weights(model).items():
                weight.assign(arrays[name].astype(np.float32))
    except (OSError, KeyError, ValueError, EOFError, zipfile.BadZipFile) as error:
        raise InputError(
            f"{path}: does not contain weights for this network ({error}). Pass an .npz file written by `train`."
        ) from error
