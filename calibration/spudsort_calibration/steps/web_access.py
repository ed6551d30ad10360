"""The `page` step: configure network access to the operator's page, and its password."""

import socket
from getpass import getpass

from spudsort.config.site import WebConfig
from spudsort.errors import InputError
from spudsort.web.password import read_password_hash, set_password
from spudsort_calibration.step_context import StepContext, StepResult

ALL_INTERFACES = "0.0.0.0"


def run_step(context: StepContext) -> StepResult:
    prompter = context.prompter
    web = context.draft.partial_site.web
    loopback_host = WebConfig().host
    is_exposed = web.host != loopback_host
    if not prompter.ask_yes_no("open-page", "Should phones on this network reach the page?", default=is_exposed):
        if is_exposed:
            context.draft.update_values(web={"host": loopback_host})
        return {"open": False}
    has_password = read_password_hash(context.state_directory) is not None
    if not has_password or prompter.ask_yes_no("new-password", "Change the page's password?", default=False):
        prompter.run_with_retry(lambda: _ask_new_password(context))
    context.draft.update_values(web={"host": web.host if is_exposed else ALL_INTERFACES})
    prompter.print_message(f"While the sorter runs, the page is at http://{socket.gethostname()}.local:{web.port}")
    return {"open": True}


def _ask_new_password(context: StepContext) -> None:
    """Read the password from the terminal and store it. Does not use `--answer`: any user can read a command line."""
    if not context.prompter.is_interactive:
        raise InputError("The page needs a password first. Pipe one into: spudsort password")
    if (password := getpass("New password: ")) != getpass("Repeat the password: "):
        raise InputError("The passwords do not match.")
    set_password(context.state_directory, password)
