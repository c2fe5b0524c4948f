import pytest

from twoview import full_config
from twoview.data import splitting
from twoview.evaluation import task
from twoview.training import reading

full_config.relatives_settings()  # now, or a test that puts the recipes back afterwards would take theirs away


@pytest.fixture
def loaded(monkeypatch):
    """The `Splits` of every data set that a command splits, in turn. Those of --eval-data come before --data's."""
    made = []

    def recording(*args, **more):
        made.append(splitting.split(*args, **more))
        return made[-1]

    for user in reading, task:
        monkeypatch.setattr(user, "split", recording)
    return made
