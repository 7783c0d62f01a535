"""Train a model that is sharded with FSDP2. Each rank steps its own shards in one fused pass.

    torchrun --standalone --nproc-per-node=2 examples/torch_fsdp.py

The gradients are clipped by their norm over all ranks. On GPUs, use "nccl" and a "cuda" mesh.
"""

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard

from numba_optim.torch import AdamW

dist.init_process_group("gloo")
mesh = dist.init_device_mesh("cpu", (dist.get_world_size(),))

torch.manual_seed(0)  # the same model on every rank
model = nn.Sequential(nn.Linear(4, 33), nn.Tanh(), nn.Linear(33, 1))
fully_shard(model, mesh=mesh)
opt = AdamW(model.parameters(), lr=0.02, max_grad_norm=1.0, skip_nonfinite=True)

torch.manual_seed(1 + dist.get_rank())  # and its own data
for _ in range(100):
    inputs = torch.randn(64, 4)
    loss = (model(inputs) - inputs.sum(1, keepdim=True).tanh()).square().mean()
    opt.zero_grad()
    loss.backward()
    opt.step()

if dist.get_rank() == 0:
    norm = opt.last_step.grad_norm
    print(f"{dist.get_world_size()} ranks: loss {loss.item():.4f}, gradient norm {norm:.3f}")
assert loss < 0.05
dist.destroy_process_group()
