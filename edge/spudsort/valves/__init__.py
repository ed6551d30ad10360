"""The valve process, its scheduler and its client. It imports no numpy, OpenCV or pydantic."""
