"""Device functions, which compile into a kernel and also run on either framework's arrays."""
