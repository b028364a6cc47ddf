"""Rotary embedding, `y = u · cos + rotate_pairs(u) · sin`, where `u` is `x` or its RMSNorm."""
