from tests.hosts.checkpoints.conftest import seed  # noqa: F401
