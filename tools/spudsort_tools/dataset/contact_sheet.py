"""Render a contact sheet: sample images of every class with their boxes, to verify that labels were read correctly."""

import itertools

import cv2
import numpy as np

from spudsort.arrays import Array, Image
from spudsort_tools.dataset.dataset import DataSet, Example
from spudsort_tools.dataset.images import load_resized_image

TILE_PX = 256
COLUMN_COUNT = 6
MAX_TILE_COUNT = 36


def render_contact_sheet(dataset: DataSet) -> Image:
    """Return a grid of up to `MAX_TILE_COUNT` annotated images from `dataset`."""
    examples = _select_examples(dataset)
    row_count = -(-len(examples) // COLUMN_COUNT)
    sheet = np.full((row_count * TILE_PX, COLUMN_COUNT * TILE_PX, 3), 32, np.uint8)
    for tile_index, example in enumerate(examples):
        tile = load_resized_image(example.path, TILE_PX - 4)
        for box, label in zip(example.boxes * max(tile.shape[:2]) / max(example.size), example.labels, strict=True):
            class_name = dataset.classes[label]
            draw_box(tile, box, _get_class_colour(label), class_name if class_name.isascii() else f"class {label + 1}")
        top, left = (TILE_PX * grid_index + 2 for grid_index in divmod(tile_index, COLUMN_COUNT))
        sheet[top : top + tile.shape[0], left : left + tile.shape[1]] = tile
    return sheet


def draw_box(image: Image, box: Array, colour: tuple[int, ...], text: str = "") -> None:
    """Draw `box` (x0, y0, x1, y1) on `image` in place, with `text` in the box's top-left corner."""
    x0, y0, x1, y1 = box.round().astype(int).tolist()
    cv2.rectangle(image, (x0, y0), (x1 - 1, y1 - 1), colour, 2)
    if text:
        (text_width, text_height), _ = cv2.getTextSize(text, cv2.FONT_HERSHEY_SIMPLEX, 0.4, 1)
        cv2.rectangle(image, (x0, y0), (x0 + text_width + 4, y0 + text_height + 4), colour, cv2.FILLED)
        cv2.putText(image, text, (x0 + 2, y0 + text_height), cv2.FONT_HERSHEY_SIMPLEX, 0.4, (0, 0, 0), 1, cv2.LINE_AA)


def _select_examples(dataset: DataSet) -> list[Example]:
    """Select examples round-robin by class. Images without boxes count as one more class."""
    indices_by_label: dict[int, list[int]] = {}
    for index in np.random.default_rng(0).permutation(len(dataset.examples)).tolist():
        for label in set(dataset.examples[index].labels.tolist()) or {-1}:
            if len(indices := indices_by_label.setdefault(label, [])) < MAX_TILE_COUNT:
                indices.append(index)
    interleaved = itertools.chain.from_iterable(itertools.zip_longest(*indices_by_label.values()))
    return [dataset.examples[index] for index in dict.fromkeys(interleaved) if index is not None][:MAX_TILE_COUNT]


def _get_class_colour(label: int) -> tuple[int, ...]:
    hsv = np.array([[[(40 + 69 * label) % 180, 170, 255]]], np.uint8)
    return tuple(cv2.cvtColor(hsv, cv2.COLOR_HSV2BGR)[0, 0].tolist())
