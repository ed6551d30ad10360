"""The `spudsort-calibrate` command. Each subcommand imports its dependencies lazily, so that `--help` is fast."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from spudsort.commands.common import INPUT_ERROR_EXIT_CODE, VersionFlag, configure_libraries, create_app
from spudsort.commands.options import JsonFlag, ModelDirectoryOption, SiteFileOption, StateDirectoryOption
from spudsort.errors import InputError
from spudsort.state_directory import DEFAULT_STATE_DIRECTORY
from spudsort_calibration import SERVICE_SITE_PATH

WizardSiteOption = Annotated[
    Path | None, typer.Option("--site", metavar="FILE", help=f"The site file.  [default: {SERVICE_SITE_PATH}]")
]
SimulateFlag = Annotated[bool, typer.Option("--practice", help="Use a simulated machine, in ./spudsort-practice.")]
SeedOption = Annotated[int, typer.Option("--seed", min=0, help="The random seed of the simulated machine.")]
InjectErrorsFlag = Annotated[bool, typer.Option("--mishaps", help="With --practice, inject technician errors.")]
PhotosArgument = Annotated[
    list[Path] | None, typer.Argument(metavar="[IMAGE]...", help="Photos to use instead of the camera.")
]
VideoOption = Annotated[
    Path | None, typer.Option("--video", metavar="FILE", help="A video to use instead of the camera.")
]
ChessboardOption = Annotated[
    str | None, typer.Option("--chessboard", metavar="9x6", help="The inner corner counts of a plain chessboard.")
]
AnswersOption = Annotated[list[str] | None, typer.Option("--answer", metavar="NAME=VALUE", help="Answer a question.")]
AssumeYesFlag = Annotated[
    bool, typer.Option("--yes", help="Do not prompt: accept the defaults, stop the service, and save.")
]
PreviewDirectoryOption = Annotated[
    Path | None, typer.Option("--pictures", metavar="DIR", help="The output directory for preview images.")
]
WizardStateOption = Annotated[
    Path | None, typer.Option("--state", metavar="DIR", help="The state directory, which stores the page's password.")
]

app = create_app("Commission a sorter. Without a command, run every step in order.")
app.info.no_args_is_help = False


def _invoke_wizard(step_name: str | None, context: typer.Context) -> None:
    """Run the wizard. The command's parameters in `context` must be named like the fields of `WizardOptions`."""
    from spudsort_calibration.wizard import run_wizard
    from spudsort_calibration.wizard_options import WizardOptions

    options = WizardOptions(**{name: value for name, value in context.params.items() if value is not None})
    result = run_wizard(options, step_name)
    if options.as_json:
        typer.echo(json.dumps(result))


@app.callback(invoke_without_command=True)
def run_all_steps(
    context: typer.Context,
    site_path: WizardSiteOption = None,
    simulate: SimulateFlag = False,
    seed: SeedOption = 0,
    inject_errors: InjectErrorsFlag = False,
    chessboard_shape: ChessboardOption = None,
    answers: AnswersOption = None,
    assume_yes: AssumeYesFlag = False,
    preview_directory: PreviewDirectoryOption = None,
    state_directory: WizardStateOption = None,
    as_json: JsonFlag = False,
    _version: VersionFlag = False,
) -> None:
    configure_libraries()
    if context.invoked_subcommand is None:
        _invoke_wizard(None, context)
    elif any(context.params.values()):  # an ignored --practice would fire real valves
        raise InputError(f"Put the options after the command: spudsort-calibrate {context.invoked_subcommand} --...")


def _run_basic_step(
    context: typer.Context,
    site_path: WizardSiteOption = None,
    simulate: SimulateFlag = False,
    seed: SeedOption = 0,
    answers: AnswersOption = None,
    assume_yes: AssumeYesFlag = False,
    as_json: JsonFlag = False,
) -> None:
    _invoke_wizard(context.info_name, context)


def _run_camera_step(
    context: typer.Context,
    photo_paths: PhotosArgument = None,
    video_path: VideoOption = None,
    site_path: WizardSiteOption = None,
    simulate: SimulateFlag = False,
    seed: SeedOption = 0,
    answers: AnswersOption = None,
    assume_yes: AssumeYesFlag = False,
    preview_directory: PreviewDirectoryOption = None,
    as_json: JsonFlag = False,
) -> None:
    _invoke_wizard(context.info_name, context)


def _run_lens_step(
    context: typer.Context,
    photo_paths: PhotosArgument = None,
    video_path: VideoOption = None,
    chessboard_shape: ChessboardOption = None,
    site_path: WizardSiteOption = None,
    simulate: SimulateFlag = False,
    seed: SeedOption = 0,
    assume_yes: AssumeYesFlag = False,
    preview_directory: PreviewDirectoryOption = None,
    as_json: JsonFlag = False,
) -> None:
    _invoke_wizard("lens", context)


def _run_web_access_step(
    context: typer.Context,
    site_path: WizardSiteOption = None,
    state_directory: WizardStateOption = None,
    answers: AnswersOption = None,
    assume_yes: AssumeYesFlag = False,
    as_json: JsonFlag = False,
) -> None:
    _invoke_wizard("page", context)


for command_name, command, help_text in (
    ("machine", _run_basic_step, "Detect the camera and GPIO chip, and configure the belt and the ejector banks."),
    ("picture", _run_camera_step, "Set the camera's exposure, white balance and focus, and check the lighting."),
    ("lens", _run_lens_step, "Calibrate the lens. The result from photos or a video is saved only with --site."),
    ("geometry", _run_camera_step, "Measure the camera pose and the belt's edges from a sheet on the running belt."),
    ("speed", _run_camera_step, "Measure the belt's speed, and the encoder's millimetres per count."),
    ("ejectors", _run_basic_step, "Trace the ejector wiring and measure the valve timing. This fires the valves."),
    ("page", _run_web_access_step, "Enable network access to the operator's page, with a password."),
    ("verdict", _run_basic_step, "Measure the capacity of this computer and layout: maximum speed and throughput."),
):
    app.command(command_name, help=help_text)(command)


@app.command("sheet")
def write_sheet(
    pdf_path: Annotated[Path, typer.Argument(metavar="[PDF]", help="The output file.")] = Path("spudsort-sheet.pdf"),
    paper_size: Annotated[str, typer.Option("--paper", metavar="SIZE", help="The paper size: a4 or letter.")] = "a4",
) -> None:
    """Write the calibration sheet, for printing."""
    from spudsort_calibration.calibration_sheet import PRINT_INSTRUCTIONS, write_calibration_sheet

    write_calibration_sheet(pdf_path, paper_size)
    typer.echo(f"Wrote {pdf_path}. {PRINT_INSTRUCTIONS}")


@app.command("teach")
def teach_model(
    good_videos: Annotated[
        list[Path] | None, typer.Option("--good", metavar="VIDEO", help="A video of good tubers.")
    ] = None,
    reject_videos: Annotated[
        list[str] | None, typer.Option("--bad", metavar="[DEFECT=]VIDEO", help="A video of rejects. Repeatable.")
    ] = None,
    site_path: SiteFileOption = SERVICE_SITE_PATH,
    output_directory: Annotated[
        Path | None, typer.Option("--out", metavar="DIR", help="With videos: the model directory to write.")
    ] = None,
    model_directory: ModelDirectoryOption = None,
    loss_pct: Annotated[
        float | None,
        typer.Option(
            "--lose-pct", metavar="PCT", help="The percentage of good tubers to reject. Default without rejects: 2."
        ),
    ] = None,
    defects: Annotated[
        list[str] | None, typer.Option("--defect", metavar="NAME", help="Live: collect examples of this defect.")
    ] = None,
    variety: Annotated[
        str, typer.Option("--variety", metavar="NAME", help="Live: use the taught model for lots of this variety.")
    ] = "",
    state_directory: StateDirectoryOption = DEFAULT_STATE_DIRECTORY,
    cancel: Annotated[bool, typer.Option("--cancel", help="End an unfinished teaching session.")] = False,
    as_json: JsonFlag = False,
) -> None:
    """Teach the sorter a crop from examples of good tubers and of rejects: live, or from videos."""
    from spudsort.daemon.control_socket import send_command
    from spudsort.teaching.cross_validation import validate_loss_pct
    from spudsort_calibration.prompter import Prompter
    from spudsort_calibration.teaching import run_live_teaching, run_video_teaching

    prompter = Prompter(as_json=as_json)
    validate_loss_pct(loss_pct)
    if cancel:
        send_command(state_directory, "teach-cancel")
        prompter.print_message("No teaching session is active. To resume sorting: sudo spudsort resume")
    elif not (good_videos or reject_videos or output_directory or model_directory):
        run_live_teaching(prompter, state_directory, defects or [], variety, loss_pct)
    elif not (good_videos and output_directory) or defects or variety:
        raise InputError("To teach from videos, give --good VIDEO and --out DIR, and neither --defect nor --variety.")
    else:
        result = run_video_teaching(
            prompter,
            good_videos=good_videos,
            reject_videos=reject_videos or [],
            site_path=site_path,
            model_directory=model_directory,
            output_directory=output_directory,
            loss_pct=loss_pct,
        )
        if as_json:
            typer.echo(json.dumps(result))


@app.command("health")
def check_health(
    site_path: SiteFileOption = SERVICE_SITE_PATH,
    state_directory: StateDirectoryOption = DEFAULT_STATE_DIRECTORY,
    as_json: JsonFlag = False,
) -> None:
    """Check the computer, the site file and the sorter, without interrupting it. The exit code is 2 on a fault."""
    from spudsort_calibration.health_checks import print_checks, run_all_checks
    from spudsort_calibration.prompter import Prompter

    checks = run_all_checks(site_path, state_directory)
    print_checks(Prompter(as_json=as_json), checks)
    if as_json:
        typer.echo(json.dumps([asdict(check) for check in checks]))
    if any(check.result == "fault" for check in checks):
        raise typer.Exit(INPUT_ERROR_EXIT_CODE)


@app.command("support")
def create_support_bundle(
    archive_path: Annotated[Path, typer.Argument(metavar="ARCHIVE", help="The zip file to write.")],
    site_path: SiteFileOption = SERVICE_SITE_PATH,
    state_directory: StateDirectoryOption = DEFAULT_STATE_DIRECTORY,
) -> None:
    """Write a support bundle: the health checks, configuration, log and a few frames, with secrets redacted."""
    from spudsort_calibration.support_bundle import write_support_bundle

    file_names = write_support_bundle(archive_path, site_path, state_directory)
    typer.echo(f"Wrote {archive_path}, with {', '.join(file_names)}.")
