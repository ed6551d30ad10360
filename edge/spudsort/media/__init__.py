"""Reading, writing and annotation of videos and images."""
