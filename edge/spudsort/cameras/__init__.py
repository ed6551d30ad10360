"""Camera back ends. Each frame is timestamped at mid-exposure, on the monotonic clock."""
