from tests.support.commands import workspace  # noqa: F401
