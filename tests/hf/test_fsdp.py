"""The fused loss under FSDP2, whose hooks hang on a module's result, in a group of one process."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

import torchact
from tests.hf import tiny
from tests.hf.test_lora import get_group_sizes, make_pair


@pytest.fixture
def mesh(pt):
    backend = "nccl" if pt.device == "cuda" else "gloo"
    dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
    yield init_device_mesh(pt.device, (1,))
    dist.destroy_process_group()


def compute_gradients(model, loss_scale=1.0):
    """The loss and the unsharded gradients, with the loss scaled in place as `Trainer` does."""
    loss = model(**tiny.labelled(model)).loss
    loss *= loss_scale
    loss.backward()
    trained = {name: p for name, p in model.named_parameters() if p.requires_grad}
    return loss.detach(), {name: p.grad.full_tensor() for name, p in trained.items()}


def shard_pair(family, mesh, logits, head_policy=None, **settings):
    """A stock model and a patched copy. The head is a unit of its own if it has a policy."""
    stock = tiny.build(family, mesh.device_type, **settings).train()
    torchact.hf.patch(model := copy.deepcopy(stock), logits=logits)
    for each in (stock, model):
        if head_policy is not None:
            fully_shard(each.lm_head, mesh=mesh, mp_policy=head_policy)
        fully_shard(each, mesh=mesh)
    return stock, model


@pytest.mark.parametrize("logits", [True, False])
@pytest.mark.parametrize("head_policy", [None, MixedPrecisionPolicy()], ids=["root", "head"])
@pytest.mark.parametrize("family", ["llama", "mixtral"])
@pytest.mark.sampled(cpu=2, cuda=2)
def test_a_loss_that_is_changed_in_place(mesh, family, head_policy, logits):
    settings = {"output_router_logits": True} if family == "mixtral" else {}
    stock, model = shard_pair(family, mesh, logits, head_policy, **settings)
    tiny.assert_same_results(compute_gradients(model, 0.5), compute_gradients(stock, 0.5))


def test_the_output_dtype_of_the_head_does_not_reach_the_loss(mesh):
    policy = MixedPrecisionPolicy(output_dtype=torch.float16)
    stock, model = shard_pair("llama", mesh, False, policy)
    actual = compute_gradients(model, 2.0**16)
    assert actual[0].dtype == torch.float32
    tiny.assert_same_results(actual, compute_gradients(stock, 2.0**16), 0.01)


@pytest.mark.parametrize("adapters_are_units", [False, True])
def test_lora(mesh, adapters_are_units):
    models = make_pair(tiny.build("llama", mesh.device_type).train())
    for model in models:
        model.gradient_checkpointing_enable({"use_reentrant": False})
        for name, module in model.named_modules():
            if adapters_are_units and name.endswith(("lora_A.default", "lora_B.default")):
                fully_shard(module, mesh=mesh)
        for module in (*model.model.layers, model):
            fully_shard(module, mesh=mesh)
    stock, patched = models
    tiny.assert_same_results(compute_gradients(patched), compute_gradients(stock))
    assert bool(get_group_sizes(tiny.output, patched)) != adapters_are_units
