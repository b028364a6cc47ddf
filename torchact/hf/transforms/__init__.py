"""The transforms that `patch` applies. To add one, add it here and give `patch` its keyword.

The first transform that replaces a class's `forward` ends the matching of that class, and the first
that explains a mismatch gives the report's reason. Each wrapper runs around those before it.
"""

from torchact.hf.rewrite.transform import Transform
from torchact.hf.transforms import (
    cuda_graphs,
    experts,
    fp8,
    lm_head,
    lora,
    loss,
    mlp,
    norm,
    residual,
    rope,
    unpad,
)

TRANSFORMS: list[Transform] = [
    fp8.Fp8Transform(),
    lora.LoraTransform(),
    experts.ExpertsTransform(),
    mlp.MlpTransform(),
    norm.NormTransform(),
    rope.RopeTransform(),
    residual.ResidualTransform(),
    mlp.RecomputeTransform(),
    loss.LossTransform(),
    lm_head.HeadTransform(),
    cuda_graphs.CudaGraphsTransform(),
    unpad.UnpadTransform(),
]
