from tests.pytorch.conftest import mps, seeded  # noqa: F401  (fixtures)
