"""Execute a `spudsort models` command in the running daemon, or in this process if none runs."""

from pathlib import Path

from spudsort.daemon import control_socket
from spudsort.daemon.command_handlers import build_model_commands
from spudsort.daemon.model_switcher import ModelSwitcher
from spudsort.daemon.settings_resolver import SettingsResolver
from spudsort.daemon.settings_store import SettingsStore
from spudsort.errors import InputError
from spudsort.inference.model import load_site_model
from spudsort.site_loader import load_site
from spudsort.sorting.sorter import Sorter
from spudsort.state_directory import lock_path


def execute_command(state_directory: Path, site_file: Path, command_name: str, **fields: object) -> None:
    """`site_file` is read only if no daemon runs, for the same checks that the daemon would make."""
    try:
        control_socket.send_command(state_directory, command_name, control_socket.MODEL_LOAD_TIMEOUT_S, **fields)
    except control_socket.NotRunningError:
        with lock_path(state_directory):
            site = load_site(site_file)
            resolver = SettingsResolver(state_directory, Sorter(site, load_site_model(site, None, 1)), source="camera")
            store = SettingsStore(state_directory, resolver, None)
            build_model_commands(ModelSwitcher(store, resolver))[command_name](control_socket.encode_request(fields))
            if store.save_error:
                raise InputError(f"{state_directory}: cannot be written, so nothing has changed. Use sudo.") from None
