import pytest
from support.notebook import Notebook


@pytest.fixture(scope="module")
def notebook():
    with Notebook() as notebook:
        yield notebook
