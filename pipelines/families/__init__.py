"""The built-in families."""
