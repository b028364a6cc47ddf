"""How a kernel splits an array into tiles, loads and stores them, and sums in a fixed order."""
