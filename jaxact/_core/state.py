"""Whether `portable()` is active."""

from typing import Any

import jax

# A user context is part of `jit`'s cache key, so a function is traced once for each setting.
portable: Any = jax.make_user_context(False)
