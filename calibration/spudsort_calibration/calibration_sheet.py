"""The printable calibration sheet: a ChArUco board at true scale, with a ruler for checking the print scale."""

from pathlib import Path

from PIL import Image, ImageDraw, ImageFont

from spudsort.errors import InputError
from spudsort.files import replace_atomically, translate_write_errors
from spudsort_calibration.measurement.board_detection import PATTERN_SIZE_MM, CharucoBoard

PAPER_SIZES_MM = {"a4": (297.0, 210.0), "letter": (279.4, 215.9)}
RULER_LENGTH_MM = 250
PRINT_PX_PER_MM = 20
PRINT_INSTRUCTIONS = (
    f"Print at 100%, not 'fit to page': the ruler should be {RULER_LENGTH_MM} mm long. Keep the sheet flat."
)


def render_calibration_sheet(paper_size_mm: tuple[float, float], px_per_mm: int) -> Image.Image:
    """Return a greyscale image of the sheet, with the board at its exact centre."""
    image = Image.new("L", (round(paper_size_mm[0] * px_per_mm), round(paper_size_mm[1] * px_per_mm)), 255)
    pattern = Image.fromarray(CharucoBoard().render_pattern(px_per_mm))
    image.paste(pattern, ((image.width - pattern.width) // 2, (image.height - pattern.height) // 2))
    canvas = ImageDraw.Draw(image)
    font = ImageFont.load_default(3 * px_per_mm)

    def to_px(x_mm: float, y_mm: float) -> tuple[float, float]:
        return image.width / 2 + x_mm * px_per_mm, image.height / 2 + y_mm * px_per_mm

    canvas.text(to_px(0, -PATTERN_SIZE_MM[1] / 2 - 10), PRINT_INSTRUCTIONS, fill=0, font=font, anchor="mm")
    ruler_y_mm = PATTERN_SIZE_MM[1] / 2 + 6
    line_width_px = max(px_per_mm // 5, 1)
    for position_mm in range(RULER_LENGTH_MM + 1):
        x_mm = position_mm - RULER_LENGTH_MM / 2
        tick_mm = 4.5 if position_mm % 10 == 0 else 3 if position_mm % 5 == 0 else 2
        canvas.line([to_px(x_mm, ruler_y_mm), to_px(x_mm, ruler_y_mm + tick_mm)], fill=0, width=line_width_px)
        if position_mm % 50 == 0:
            canvas.text(to_px(x_mm, ruler_y_mm + 5), str(position_mm), fill=0, font=font, anchor="mt")
    return image


def write_calibration_sheet(path: Path, paper_size: str) -> None:
    """Write the sheet as a PDF. `paper_size` is a key of `PAPER_SIZES_MM`, in any letter case."""
    if paper_size.lower() not in PAPER_SIZES_MM:
        raise InputError(f"--paper: unknown paper size {paper_size!r}. Use {' or '.join(PAPER_SIZES_MM)}.")
    if path.suffix.lower() != ".pdf":
        raise InputError(f"{path}: only a PDF prints at true scale. End the file name with .pdf.")
    image = render_calibration_sheet(PAPER_SIZES_MM[paper_size.lower()], PRINT_PX_PER_MM)
    image = image.convert("1", dither=Image.Dither.NONE)
    with translate_write_errors(path), replace_atomically(path) as temporary_path:
        image.save(temporary_path, "PDF", resolution=25.4 * PRINT_PX_PER_MM, title="Spudsort calibration sheet")
