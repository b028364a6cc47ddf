"""A scanned decoder on a 2 × 2 mesh, beside the same decoder from Flax's own parts."""

import json
from concurrent.futures import ThreadPoolExecutor

import jax
import pytest

from tests.support import decoder, lowering
from tests.support.processes import run_python


@pytest.mark.slow
def test_no_more_collectives_than_stock_on_cpu_devices(monkeypatch):
    cpus = jax.devices("cpu")
    monkeypatch.setattr(jax, "devices", lambda *_: cpus)
    stock, portable = (decoder.count_collectives(decoder.compile_step(f)) for f in (False, True))
    with lowering.lower_per_shard():
        per_shard = decoder.count_collectives(decoder.compile_step(True))
    assert stock["all-reduce"]
    assert portable <= stock
    assert per_shard <= stock


@pytest.mark.cuda
@pytest.mark.long
def test_on_a_mocked_gpu_mesh_and_again_from_the_cache(tmp_path):
    script = f"""
        import json, sys, jax
        jax.config.update("jax_mock_gpu_topology", "4x1x1")
        jax.config.update("jax_compilation_cache_dir", {str(tmp_path)!r})
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
        jax.config.update("jax_remove_custom_partitioning_ptr_from_cache_key", True)
        from tests.support import decoder
        fused = sys.argv[1] == "ours"
        text = decoder.compile_step(fused)
        assert ("triton_kernel_call" in text) == fused
        print(json.dumps(decoder.count_collectives(text)))
    """
    flags = (
        "--xla_gpu_shard_autotuning=false --xla_gpu_autotune_level=0 "
        "--xla_gpu_enable_triton_gemm=false --xla_backend_optimization_level=0"
    )

    def collectives(variant):
        found = run_python(
            "-c", script, variant, timeout=180, XLA_FLAGS=flags, JAX_PLATFORMS="cuda"
        )
        return json.loads(found.splitlines()[-1])

    with ThreadPoolExecutor() as pool:
        ours, stock = pool.map(collectives, ("ours", "stock"))
    assert 0 < sum(ours.values()) <= sum(stock.values()), (ours, stock)
    assert collectives("ours") == ours
    assert len(list(tmp_path.glob("jit_loss-*-cache"))) == 2
