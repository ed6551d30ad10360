"""An emulated sorting line: synthetic tubers, a belt, a camera and ejectors."""
