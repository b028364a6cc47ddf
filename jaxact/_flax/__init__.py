"""The code that the Linen and NNX modules share."""
