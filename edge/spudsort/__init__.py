"""The sorter's runtime, with its emulator and benchmark."""
