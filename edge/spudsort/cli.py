"""The `spudsort` command. Each subcommand imports its dependencies lazily, so that `--help` is fast."""

from spudsort.commands import bench, check, control, demo, grade, models, records, replay, run
from spudsort.commands.common import VersionFlag, configure_libraries, create_app

app = create_app("An optical potato sorter.")
app.command("demo")(demo.run_emulator_demo)
app.command("replay")(replay.run_replay)
app.command("grade")(grade.grade_photos)
app.command("check")(check.check_files)
app.command("bench")(bench.run_benchmark)
app.command("run")(run.run_daemon)
app.command("close-valves")(run.close_valves)
app.command("status")(control.show_status)
app.command("pause")(control.pause_sorting)
app.command("resume")(control.resume_sorting)
app.command("reset")(control.reset_guard_latch)
app.command("record")(control.record_video)
app.command("password")(control.change_password)
app.command("report")(records.report_lots)
app.command("backup")(records.write_backup)
app.command("restore")(records.restore_from_backup)
app.command("export")(models.export_dataset)
app.add_typer(models.app, name="models")


@app.callback()
def _prepare_process(_version: VersionFlag = False) -> None:
    configure_libraries()
