# ruff: noqa: E402  (the environment and the collector are configured before the imports)
import atexit
import contextlib
import gc
import os
import sys
from pathlib import Path

# Both frameworks share one GPU, and the sharding tests need 8 CPU devices. JAX reads these once.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
os.environ.setdefault("JAX_NUM_CPU_DEVICES", "8")
# Compile once for all workers and subprocesses, and nothing that only serves speed or a profiler.
os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", str(Path(__file__).parents[1] / ".jax_cache"))
os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")
os.environ.setdefault("XLA_FLAGS", "--xla_gpu_autotune_level=0")
os.environ.setdefault("TRITON_DISABLE_LINE_INFO", "1")
os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")
os.environ.setdefault("TORCHINDUCTOR_VEC_ISA_OK", "0")
# The Hub client raises OverflowError for a timeout above 2³¹ milliseconds.
if int(os.environ.get("HF_HUB_ETAG_TIMEOUT", 0)) > 3600:
    os.environ["HF_HUB_ETAG_TIMEOUT"] = "3600"

gc.disable()  # until pytest_collection ends
atexit.register(gc.unfreeze)  # or Triton's bindings report leaks

import jax
import pytest
import torch
from hypothesis import HealthCheck, settings

from tests.support import frameworks, sampling
from tests.support.markers import linux_only

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")
torch.set_num_threads(1)
jax.config.update("jax_default_matmul_precision", "highest")
HAS_GPU = torch.cuda.is_available()


collect_ignore = [] if sys.platform == "linux" else ["kernels"]  # Triton is for Linux only


def pytest_configure(config):
    for marker in (
        "sampled(**one_in): runs a share of its parameter combinations, with every value in it",
        "costly(one_in): without a GPU, runs that share of its sample, even if values are left out",
        "versions(one_in=1): under --grid once, runs that share of its usual sample",
        "outside_portable: in tests/hf, it is not put inside torchact.portable()",
        "long: starts before the other tests",
        "optimised: XLA optimises its CPU code as it does for users, which can change the rounding",
    ):
        config.addinivalue_line("markers", marker)


def pytest_addoption(parser):
    parser.addoption("--require-cuda", action="store_true", help="fail where a GPU test would skip")
    parser.addoption(
        "--grid",
        choices=["full", "sampled", "once"],
        default="sampled",
        help="how many of each test's parameter combinations run",
    )


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """The frameworks' millions of objects live to the end, so spare the collector their visits."""
    try:
        return (yield)
    finally:
        gc.freeze()
        if not HAS_GPU:  # on a GPU, an uncollected cycle may hold gigabytes
            gc.set_threshold(50_000, 20, 100)
        gc.enable()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol():
    """Freeze the objects that outlive a test, so that `gc.collect()` does not traverse the caches.

    Each `Trainer.train()` calls it, as do the command and the benchmarks.
    """
    try:
        return (yield)
    finally:
        if not HAS_GPU:
            gc.collect()
            gc.freeze()


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    grid = config.getoption("--grid")
    kept = items if grid == "full" else sampling.sample_items(items, once=grid == "once")
    config.hook.pytest_deselected(items=list(set(items) - set(kept)))
    items[:] = sampling.order_items(kept, int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", 1)))


def pytest_runtest_setup(item):
    optimised = HAS_GPU or item.get_closest_marker("optimised")
    jax.config.update("jax_disable_most_optimizations", not optimised)
    if item.get_closest_marker("cuda"):
        sees = {"PyTorch": HAS_GPU, "JAX": jax.default_backend() == "gpu"}
        if blind := [name for name, found in sees.items() if not found]:
            give_up = pytest.fail if item.config.getoption("--require-cuda") else pytest.skip
            give_up(f"needs a CUDA device, and there is none for {' or '.join(blind)}")


def _target(name):
    marks = {"cuda": [pytest.mark.cuda], "interpreter": [pytest.mark.slow, linux_only]}
    return pytest.param(name, marks=marks.get(name.rpartition("-")[2], []))


def _framework(request):
    with _running(request.param) as framework:
        yield framework


@contextlib.contextmanager
def _running(target):
    package, where = target.split("-")
    framework = frameworks.create_framework(package, "cuda" if where == "cuda" else "cpu")
    framework.kernels = where != "portable"
    with framework.device_context():
        if where == "interpreter":
            from tests.support import interpreter

            with interpreter.kernels_on_cpu(package):
                yield framework
        else:
            yield framework


def _fixture(name, *targets):
    return pytest.fixture(name=name, params=list(map(_target, targets)))(
        lambda request: (yield from _framework(request))
    )


_fw = _fixture(
    "fw", "jax-portable", "torch-portable", "torch-interpreter", "jax-cuda", "torch-cuda"
)
_host = _fixture("host", "jax-portable", "torch-portable")
_jx = _fixture("jx", "jax-portable", "jax-cuda")
_jx_all = _fixture("jx_all", "jax-portable", "jax-interpreter", "jax-cuda")
_jx_cpu = pytest.fixture(name="jx_cpu")(_framework)
_pt = _fixture("pt", "torch-portable", "torch-cuda")
_pt_all = _fixture("pt_all", "torch-portable", "torch-interpreter", "torch-cuda")
_pt_kernels = _fixture("pt_kernels", "torch-interpreter", "torch-cuda")


@pytest.fixture(params=[pytest.param("interpreter", marks=linux_only), _target("cuda")])
def twins(request):
    """Both packages on the kernels."""
    with contextlib.ExitStack() as stack:
        yield [
            stack.enter_context(_running(f"{package}-{request.param}"))
            for package in ("jax", "torch")
        ]
