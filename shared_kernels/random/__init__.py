"""Keys, and the dropout mask that follows from them."""
