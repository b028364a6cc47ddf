"""Validation of the public functions' arguments, and the forms that `activation=` accepts."""
