import pytest

from ninjaless.runtime import nvrtc


@pytest.fixture(autouse=True)
def needs_nvrtc():
    try:
        nvrtc.toolkit()
    except RuntimeError as error:
        pytest.skip(str(error))
