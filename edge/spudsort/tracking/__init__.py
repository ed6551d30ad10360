"""Belt motion estimation and tuber tracking."""
