"""The exception for errors that are reported to the user without a traceback."""


class InputError(Exception):
    """A user-supplied file or value is invalid. The message names the file, the cause and the remedy."""
