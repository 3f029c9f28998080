import pytest


@pytest.fixture
def trainer_python(request):
    return request.config.getoption("--trainer-python") or pytest.skip("needs --trainer-python")
