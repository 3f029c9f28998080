"""Finding a checkpoint's files."""
