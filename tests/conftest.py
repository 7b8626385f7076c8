import pytest


@pytest.fixture(scope="session")
def smollm2():
    """The folder of the default model."""
    from model import model_folder

    try:
        return model_folder("HuggingFaceTB/SmolLM2-135M-Instruct")
    except OSError as error:
        pytest.skip(str(error))
