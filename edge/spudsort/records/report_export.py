"""Format lot reports as printable HTML, CSV, JSON or a text table."""

import base64
import csv
import io
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict
from functools import cache
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined, Template
from PIL import Image

from spudsort.errors import InputError
from spudsort.files import translate_write_errors, write_file_atomically
from spudsort.records.database import THUMBNAIL_SIZE_PX
from spudsort.records.report_queries import LotReport, LotSummary, Subtotal, Thumbnail, read_thumbnails

MEDIA_TYPES = {"html": "text/html", "csv": "text/csv", "json": "application/json"}
CSV_COLUMNS = ("lot_number", "lot", "grower", "variety", "table", "item", "tubers", "weight_kg", "value")
# Spreadsheets in locales with a decimal comma split cells at semicolons.
FORMULA_AFTER_SEMICOLON = re.compile(r";(?=[\s\"]*[=+@-])")


def export_reports(file_format: str, reports: Sequence[LotReport], database_path: Path) -> bytes:
    """Encode `reports` as `file_format`, a key of `MEDIA_TYPES`. HTML includes thumbnails from `database_path`."""
    if file_format == "json":
        return format_json(reports).encode()
    if file_format == "csv":
        return _format_csv(reports).encode("utf-8-sig")  # without a BOM, Excel misreads non-ASCII text
    return (
        _load_template()
        .render(lots=[(report, read_thumbnails(database_path, report.lot_id)) for report in reports])
        .encode()
    )


def save_reports(path: Path, reports: Sequence[LotReport], database_path: Path) -> None:
    """Write `reports` to `path`, in the format that its extension selects."""
    if (file_format := path.suffix.lower().lstrip(".")) not in MEDIA_TYPES:
        raise InputError(
            f"{path}: has an unsupported report format. Use one of the extensions: .{', .'.join(MEDIA_TYPES)}."
        )
    content = export_reports(file_format, reports, database_path)
    with translate_write_errors(path):
        write_file_atomically(path, content)


def format_json(reports: Sequence[LotReport]) -> str:
    return json.dumps({"lots": [_serialize_report(report) for report in reports]})


def serialize_summary(summary: LotSummary) -> dict[str, Any]:
    """Return `summary` under its JSON keys, which are a public format."""
    return {
        "number": summary.lot_id,
        "name": summary.name,
        "grower": summary.grower,
        "variety": summary.variety,
        "started": summary.started_at,
        "until": summary.last_active_at,
        "open": summary.is_open,
        "tubers": summary.tuber_count,
        "ejected": summary.ejected_count,
        "weight_kg": summary.weight_kg,
    }


def _serialize_report(report: LotReport) -> dict[str, Any]:
    return serialize_summary(report) | {
        "late": report.late_count,
        "unreached": report.unreached_count,
        "unfired": report.unfired_count,
        "uninspected": report.uninspected_count,
        "unseen_mm": report.unseen_mm,
        "grades": _serialize_subtotals(report.grades),
        "reasons": _serialize_subtotals(report.reasons),
        "sizes_mm": _serialize_subtotals(report.sizes_mm),
        "outlets": _serialize_subtotals(report.outlets),
        "in_force": [
            {
                "recipe": usage.recipe,
                "recipe_text": usage.recipe_text,
                "adjusted": usage.sensitivity_overrides,
                "model": usage.model,
                "source": usage.source,
                "tubers": usage.tuber_count,
            }
            for usage in report.grading_configs
        ],
        "faults": report.fault_counts,
        "events": [{"at": event.timestamp, "what": event.description} for event in report.events],
        "hand_counts": {
            outlet: {"good": count.good_count, "bad": count.bad_count} for outlet, count in report.hand_counts.items()
        },
        "measured": asdict(report.accuracy) if report.accuracy else None,
    }


def _serialize_subtotals(subtotals: Mapping[str, Subtotal]) -> dict[str, dict[str, float]]:
    return {
        name: {"tubers": subtotal.tuber_count, "weight_kg": subtotal.weight_kg} for name, subtotal in subtotals.items()
    }


def format_table(reports: Sequence[LotReport]) -> str:
    name_width = max(map(len, ["lot", *(report.name for report in reports)]))
    format_line = f"{{:>4}}  {{:<{name_width}}}{{:>10}}{{:>10}}{{:>10}}{{:>8}}{{:>13}}  {{}}".format
    lines = [format_line("", "lot", "tubers", "kg", "ejected", "missed", "uninspected", "faults")]
    for report in reports:
        totals = (
            report.tuber_count,
            round(report.weight_kg),
            report.ejected_count,
            report.missed_count,
            report.uninspected_count,
        )
        lines.append(
            format_line(
                report.lot_id,
                report.name,
                *totals,
                ", ".join(f"{fault_name} ×{fault_count}" for fault_name, fault_count in report.fault_counts.items()),
            )
        )
    return "\n".join(map(str.rstrip, lines))


def build_file_name(report: LotReport, file_format: str) -> str:
    return "-".join(["lot", str(report.lot_id), *re.findall(r"[a-z0-9]+", report.name.lower())]) + f".{file_format}"


def _format_csv(reports: Sequence[LotReport]) -> str:
    buffer = io.StringIO()
    writer = csv.DictWriter(buffer, CSV_COLUMNS)
    writer.writeheader()
    for report in reports:
        lot_cells = {
            "lot": escape_spreadsheet_text(report.name),
            "grower": escape_spreadsheet_text(report.grower),
            "variety": escape_spreadsheet_text(report.variety),
        }
        for table_name, item, cells in _iter_csv_rows(report):
            writer.writerow(
                {
                    "lot_number": report.lot_id,
                    **lot_cells,
                    "table": table_name,
                    "item": escape_spreadsheet_text(item),
                    **cells,
                }
            )
    return buffer.getvalue()


def _iter_csv_rows(report: LotReport) -> Iterator[tuple[str, str, Mapping[str, object]]]:
    yield "lot", "all", {"tubers": report.tuber_count, "weight_kg": report.weight_kg}
    yield "lot", "ejected", {"tubers": report.ejected_count}
    yield "lot", "late", {"tubers": report.late_count}
    yield "lot", "unreached", {"tubers": report.unreached_count}
    yield "lot", "unfired", {"tubers": report.unfired_count}
    yield "lot", "uninspected", {"tubers": report.uninspected_count}
    yield "lot", "started", {"value": report.started_at}
    yield "lot", "until", {"value": report.last_active_at}
    yield "lot", "unseen_mm", {"value": report.unseen_mm}
    sizes = {f"mesh {size_band} mm": subtotal for size_band, subtotal in report.sizes_mm.items()}
    for table_name, subtotals in (
        ("grade", report.grades),
        ("reason", report.reasons),
        ("size", sizes),
        ("outlet", report.outlets),
    ):
        yield from ((table_name, name, cells) for name, cells in _serialize_subtotals(subtotals).items())
    for usage in report.grading_configs:
        recipe = ", ".join(
            [usage.recipe, *(f"{defect} {value:g}" for defect, value in usage.sensitivity_overrides.items())]
        )
        yield (
            "in_force",
            recipe,
            {"tubers": usage.tuber_count, "value": f"model {escape_spreadsheet_text(usage.model)}, {usage.source}"},
        )
    yield from (("fault", name, {"value": fault_count}) for name, fault_count in report.fault_counts.items())
    yield from (("event", event.description, {"value": event.timestamp}) for event in report.events)
    for outlet, count in report.hand_counts.items():
        yield "counted_good", outlet, {"tubers": count.good_count}
        yield "counted_bad", outlet, {"tubers": count.bad_count}
    for name, rate in asdict(report.accuracy).items() if report.accuracy else ():
        yield from (
            ("measured", f"{name}_{field_name}", {"value": value_pct}) for field_name, value_pct in (rate or {}).items()
        )


def escape_spreadsheet_text(text: str) -> str:
    """Prefix an apostrophe where a spreadsheet would parse `text` as a formula (`=1+1`), number (`0012`) or date."""
    return FORMULA_AFTER_SEMICOLON.sub(";'", text if not text or text[0].isalpha() else f"'{text}")


def _encode_data_url(thumbnail: Thumbnail) -> str:
    buffer = io.BytesIO()
    Image.frombytes("RGB", (THUMBNAIL_SIZE_PX, THUMBNAIL_SIZE_PX), thumbnail.pixels, "raw", "BGR").save(
        buffer, "JPEG", quality=90
    )
    return f"data:image/jpeg;base64,{base64.b64encode(buffer.getvalue()).decode()}"


@cache
def _load_template() -> Template:
    environment = Environment(loader=PackageLoader(__package__, "."), autoescape=True, undefined=StrictUndefined)
    environment.filters |= {
        "data_url": _encode_data_url,
        "spaced": lambda name: name.replace("_", " "),
        "thousands": "{:,}".format,
        "kg": "{:,.1f}".format,
        "to_minutes": lambda timestamp: timestamp[:16].replace("T", " "),
    }
    return environment.get_template("report.html")
