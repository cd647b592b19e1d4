from tests.rules.project import finished, project  # noqa: F401
