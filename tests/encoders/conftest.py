from tests.encoders.fake_hub import hub  # noqa: F401
