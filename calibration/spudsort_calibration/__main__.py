"""`python -m spudsort_calibration` is `spudsort-calibrate`."""

from spudsort_calibration.cli import app

if __name__ == "__main__":
    app(prog_name="spudsort-calibrate")
