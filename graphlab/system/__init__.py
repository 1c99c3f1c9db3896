"""Worker processes, signals and file access."""
