import pytest

from tests.system.remote import Remote


@pytest.fixture
def remote(stack):
    """remote(cluster or address, **options): a Remote that is killed when the test ends."""

    def start(where, **options):
        trainer = Remote(getattr(where, "address", where), **options)
        stack.callback(trainer.kill)
        return trainer

    return start
