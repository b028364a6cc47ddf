"""Activations that are written as a value only: traced, differentiated, and run as a program.

expression    the traced values, and the text that a formula is stored as
functions     the elementary functions
tracing       from a Python function to that text
built_in      the built-in activations that are written in this way
derivatives   the symbolic derivatives of traced values
program       the instructions that a kernel unrolls and the portable path runs
"""
