import pytest
from lab import users as lab_users


@pytest.fixture
def users(netns):
    with lab_users.made() as made:
        yield made
