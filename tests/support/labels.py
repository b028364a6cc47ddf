"""Passing labels outside the vocabulary to the kernels from torchact, as jaxact can."""

from dataclasses import replace
from unittest import mock

from shared_kernels.base.family import FAMILIES
from shared_kernels.families.cross_entropy.labels import LABEL_CHECK


def disable_label_check():
    """A context in which the label check returns a copy of any labels."""
    copy = lambda run, call, arrays: {"checked_labels": arrays["labels"].clone()}
    return mock.patch.dict(FAMILIES, {LABEL_CHECK: replace(FAMILIES[LABEL_CHECK], forward=copy)})
