"""The HTTP server: operator page, API, authentication and metrics."""
