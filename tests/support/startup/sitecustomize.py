"""Makes the garbage collector run less often in the subprocesses of tests.

With the default thresholds, it traverses a framework's objects many times during the import, and
again at exit.
"""

import atexit
import gc

gc.set_threshold(1_000_000, 20, 100)
atexit.register(gc.freeze)  # Triton's bindings then report leaks on stderr
