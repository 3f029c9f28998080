import logging

import pytest


@pytest.fixture
def caplog(caplog):
    """Importing verl's trainer sets the root logger's handlers to ERROR, pytest's among them."""
    caplog.handler.setLevel(logging.NOTSET)
    return caplog
