"""The one condition under which a test of a pretrained model skips."""

import pytest
from huggingface_hub import constants, hf_hub_download
from huggingface_hub.errors import LocalEntryNotFoundError, RepositoryNotFoundError


def skip_if_model_is_missing(name):
    """Skip if the hub has no model `name`, or if HF_HUB_OFFLINE is set and the cache has none."""
    missing = LocalEntryNotFoundError if constants.HF_HUB_OFFLINE else RepositoryNotFoundError
    try:
        hf_hub_download(name, "config.json")
    except missing as error:
        pytest.skip(f"{name} is missing: {error}")
