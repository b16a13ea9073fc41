from architectures.tests.conftest import difftest, python  # noqa: F401
