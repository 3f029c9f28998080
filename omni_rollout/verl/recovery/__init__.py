"""A replica that dies under verl comes back. docs/reference/replicas.md follows one from its death."""
