"""Released commands, flags, choices and answer names must remain. New ones may be added."""

import re
import shutil
from pathlib import Path

import pytest
from compatibility.harness import APPS, FIXTURES, assert_released_names, run_command, run_json_command
from typer.main import get_command

COMMON_STEP_OPTIONS = "--site site.yaml --practice --seed 1 --yes --json"


def list_usages(command, prefix):
    """Yield one line for `command`, for each of its parameters and their choices, and likewise for subcommands."""
    yield prefix
    argument_count = 0
    for parameter in command.params:
        is_repeatable = parameter.multiple or parameter.nargs == -1
        if parameter.param_type_name == "argument":
            argument_count += 1
            spellings = [f"ARGUMENT_{argument_count}"]
        else:
            suffix = "" if parameter.is_flag else " VALUE"
            spellings = [flag + suffix for flag in (*parameter.opts, *parameter.secondary_opts)]
        for spelling in spellings:
            yield f"{prefix} {spelling}"
            if is_repeatable:
                yield f"{prefix} {spelling} is repeatable"
            if not parameter.required:
                yield f"{prefix} {spelling} is optional"
    help_text = run_command(prefix, "--help").stdout
    for flag, choices in re.findall(r"(--[\w-]+) [<\[]([\w-]+(?:\|[\w-]+)+)[>\]]", help_text):
        yield from (f"{prefix} {flag} accepts {choice}" for choice in choices.split("|"))
    for name, subcommand in getattr(command, "commands", {}).items():
        yield from list_usages(subcommand, f"{prefix} {name}")


@pytest.mark.parametrize("program", APPS)
def test_released_commands_and_flags_remain(program):
    assert_released_names(program, list_usages(get_command(APPS[program]), program))


def test_released_answer_names_are_accepted():
    names = (FIXTURES / "names" / "answers.txt").read_text().split()
    options = [f"--answer={name}=1" for name in names]
    result = run_command("spudsort-calibrate speed --practice", *options, expected_status=2)
    assert "spudsort-calibrate machine" in result.stderr


@pytest.mark.parametrize(
    "step_and_options",
    [
        "picture a.jpg --video a.avi --answer save=yes --pictures out",
        "geometry a.jpg --video a.avi --answer save=yes --pictures out",
        "speed a.jpg --video a.avi --answer save=yes --pictures out",
        "lens a.jpg --video a.avi --chessboard 9x6 --pictures out",
        "ejectors --answer save=yes",
        "verdict --answer save=yes",
        "--mishaps --chessboard 9x6 --pictures out --state state --answer unknown=1",
    ],
)
def test_every_step_option_reaches_the_wizard(step_and_options):
    """The wizard matches these options to fields by name. Each call fails on its input, after that match."""
    result = run_command(f"spudsort-calibrate {step_and_options} {COMMON_STEP_OPTIONS}", expected_status=2)
    assert "Usage:" not in result.stderr


def test_released_draft_is_resumed_and_rewritten():
    draft = Path(shutil.copy(FIXTURES / "site.yaml.draft", "site.yaml.draft"))
    result = run_json_command("spudsort-calibrate machine --practice --site site.yaml")
    assert result["saved"] is False
    assert result["to_do"] == ["picture", "lens", "geometry", "speed", "ejectors"]
    assert draft.read_text().startswith("# Draft of e3b0c44298fc. To do: picture lens geometry speed ejectors\n")
    assert re.search(r"guard_pin: 5\b", draft.read_text())


@pytest.mark.parametrize(
    ("command", "snapshot_name"),
    [("spudsort demo --scene unknown", "scenes"), ("spudsort grade a.jpg --recipe unknown", "recipes")],
)
def test_released_builtin_names_are_listed_in_the_error(command, snapshot_name):
    message = run_command(command, expected_status=2).stderr
    assert_released_names(snapshot_name, re.findall(r"[\w-]+", message.rpartition(":")[2]))
