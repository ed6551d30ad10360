"""The sorting core, which converts frames to graded tubers and shots, and does no I/O."""
