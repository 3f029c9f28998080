"""Changes to a model that change no output."""
