"""Commands for the sorter's stored data: `report`, `backup` and `restore`."""

from pathlib import Path
from typing import Annotated

import typer

from spudsort.commands.options import JsonFlag, SiteFileOption, StateDirectoryOption
from spudsort.errors import InputError
from spudsort.state_directory import DATABASE_FILE_NAME, DEFAULT_STATE_DIRECTORY

INSTALLED_SITE_FILE = Path("/etc/spudsort/site.yaml")
ArchiveArgument = Annotated[Path, typer.Argument(metavar="FILE.zip")]


def report_lots(
    state_directory: StateDirectoryOption = DEFAULT_STATE_DIRECTORY,
    lot_name: Annotated[
        str | None, typer.Option("--lot", metavar="NAME", help="Only the lot with this name or number.")
    ] = None,
    output_path: Annotated[
        Path | None, typer.Option("--out", metavar="FILE", help="Save the full report: .html to print, .csv or .json.")
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Show each lot's totals, or save its full report. The sorter need not be running."""
    from spudsort.records import report_export
    from spudsort.records.report_queries import read_lots

    lots = read_lots(state_directory / DATABASE_FILE_NAME, lot_name)
    if output_path:
        report_export.save_reports(output_path, lots, state_directory / DATABASE_FILE_NAME)
    if as_json:
        typer.echo(report_export.format_json(lots))
    else:
        typer.echo(f"Saved {output_path}" if output_path else report_export.format_table(lots))


def write_backup(
    archive_path: ArchiveArgument,
    site_file: SiteFileOption = INSTALLED_SITE_FILE,
    state_directory: StateDirectoryOption = DEFAULT_STATE_DIRECTORY,
) -> None:
    """Save the site file, its model and recipes, the operator's settings and the records, even while sorting."""
    from spudsort.backup import create_backup

    result = create_backup(site_file, state_directory, archive_path)
    typer.echo(f"Saved {', '.join(result.saved_names)} in {archive_path}")
    _raise_errors(result.errors, f"{archive_path}: is incomplete. Repair the items above, and make another backup.")


def restore_from_backup(
    archive_path: ArchiveArgument,
    site_file: SiteFileOption = INSTALLED_SITE_FILE,
    state_directory: StateDirectoryOption = DEFAULT_STATE_DIRECTORY,
) -> None:
    """Restore a backup, for example onto a spare SD card. Replaced files are renamed, not deleted."""
    from spudsort.backup import restore_backup

    result = restore_backup(archive_path, site_file, state_directory)
    for path in result.restored_paths:
        typer.echo(f"Restored {path}")
    _raise_errors(result.errors, f"{archive_path}: is only partly restored. Take the items above from another backup.")


def _raise_errors(error_messages: list[str], summary: str) -> None:
    if error_messages:
        raise InputError("\n".join([*error_messages, summary]))
