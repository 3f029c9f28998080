"""From a request's ids, chat and media to the engine's input."""
