"""The entry point of `python -m spudsort`, which is equivalent to the `spudsort` command."""

from spudsort.cli import app

if __name__ == "__main__":
    app(prog_name="spudsort")
