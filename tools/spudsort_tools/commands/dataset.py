"""`spudsort-tools dataset`."""

import json
from collections import Counter
from pathlib import Path
from typing import Annotated

import typer

from spudsort.commands.common import create_app
from spudsort.commands.options import JsonFlag
from spudsort_tools.commands import common

app = create_app("Validate labelled photos before training.")


@app.command("check")
def check_dataset(
    dataset_path: Annotated[
        Path, typer.Argument(metavar="PATH", help="The data set's directory, its data.yaml, or a COCO file.")
    ],
    image_directory: common.ImageDirectoryOption = None,
    sheet_path: Annotated[
        Path | None,
        typer.Option("--sheet", metavar="FILE", help="The contact sheet to write. Default: in a temporary directory."),
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Count a data set's photos and boxes, report each problem with its file, and render a contact sheet."""
    common.require_libraries("defusedxml")
    import tempfile

    from spudsort.media.images import write_photo
    from spudsort_tools.dataset.contact_sheet import render_contact_sheet
    from spudsort_tools.dataset.loader import read_dataset

    if sheet_path:
        common.require_new_path(sheet_path, "--sheet")
    dataset = read_dataset(dataset_path, image_directory)
    if sheet_path is None and not as_json:
        sheet_path = Path(tempfile.mkdtemp(prefix="spudsort-")) / "contact-sheet.jpg"
    if sheet_path:
        write_photo(sheet_path, render_contact_sheet(dataset))
    box_counts = dataset.box_counts
    split_counts = dict(sorted(Counter(example.split for example in dataset.examples).items()))
    totals = {"images": len(dataset.examples), "boxes": sum(box_counts.values()), "classes": box_counts}
    if as_json:
        details = {"problems": dataset.problems, "format": dataset.format, "splits": split_counts}
        typer.echo(json.dumps(totals | details))
        return
    for problem in dataset.problems:
        typer.echo(problem)
    split_summary = ", ".join(f"{count} {split}" for split, count in split_counts.items())
    typer.echo(f"{dataset.format}: {totals['images']} photos ({split_summary}), {totals['boxes']} boxes")
    for class_name, count in box_counts.items():
        typer.echo(f"{count:8}  {class_name}")
    typer.echo(f"Problems: {len(dataset.problems)}. Contact sheet: {sheet_path}")
