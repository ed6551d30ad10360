"""The SQLite database of lots, tubers and faults."""
