from tests.utils.fake_gpus import install_gpus  # noqa: F401
