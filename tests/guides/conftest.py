from tests.live.conftest import oracle, pytest_generate_tests, upstream  # noqa: F401
