"""What each of two ranks does for `test_distributed.py`. It knows nothing of flagreg.

torchrun --nproc-per-node 2 distributed_program.py FOLDER [BACKEND] [--compile]
"""

import sys

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as checkpoint
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp import fully_shard
from torch.testing import assert_close

folder, *backend = (each for each in sys.argv[1:] if each != "--compile")
dist.init_process_group(*backend)
rank = dist.get_rank()
torch.accelerator.set_device_index(rank)
device = torch.device(torch.accelerator.current_accelerator().type, rank)


def collectives(device):
    mine = (torch.arange(8.0).view(4, 2) + 10 * rank).to(device)
    found = {name: mine.clone() for name in ("sum", "most", "broadcast", "exchanged", "received")}
    found |= {"gathered": mine.new_empty(8, 2), "listed": [mine.clone(), mine.clone()]}
    found |= {"scattered": mine.new_empty(2, 2), "objects": [None, None]}
    dist.all_reduce(found["sum"])
    dist.all_reduce(found["most"], dist.ReduceOp.MAX, async_op=True).wait()
    dist.broadcast(found["broadcast"], 1)
    dist.all_gather_into_tensor(found["gathered"], mine)
    dist.all_gather(found["listed"], mine)
    dist.reduce_scatter_tensor(found["scattered"], mine)
    dist.all_to_all_single(found["exchanged"], mine)
    dist.all_gather_object(found["objects"], rank)
    for work in (dist.irecv(found["received"], 1 - rank), dist.isend(mine, 1 - rank)):
        work.wait()
    dist.barrier()
    return found


class Network(nn.Sequential):
    def forward(self, x):  # inside DDP, Dynamo skips the `forward` of PyTorch's own modules
        return self[1](self[0](x).tanh())


def network():
    torch.manual_seed(0)
    return Network(nn.Linear(3, 5), nn.Linear(5, 2))


def sharded():
    model = network().to(device)
    fully_shard(model[0])
    return fully_shard(model)


def step(model, optimiser, x):
    optimiser.zero_grad()
    is_compiled = "--compile" in sys.argv and not x.is_cpu
    (torch.compile(model) if is_compiled else model)(x).square().mean().backward()
    nn.utils.clip_grad_norm_(model.parameters(), 0.1)
    optimiser.step()
    whole = [getattr(x, "full_tensor", x.detach)() for p in model.parameters() for x in (p, p.grad)]
    return [each.detach().cpu().clone() for each in whole]


def with_optimiser(model):
    return model, torch.optim.SGD(model.parameters(), 0.5, momentum=0.9)


def named(training):
    return dict(zip(("model", "optimiser"), get_state_dict(*training), strict=True))


assert_close(collectives(device), collectives("cpu"), check_device=False)

alone = with_optimiser(network())
batches = torch.randn(2, 4, 3)
expected = [step(*alone, batch) for batch in batches]
mine = batches[:, 2 * rank : 2 * rank + 2].to(device)

replicated = with_optimiser(nn.parallel.DistributedDataParallel(network().to(device)))
assert_close([step(*replicated, batch) for batch in mine], expected)

first, resumed = with_optimiser(sharded()), with_optimiser(sharded())
assert_close(step(*first, mine[0]), expected[0])
checkpoint.save(named(first), checkpoint_id=folder)
state = named(resumed)
checkpoint.load(state, checkpoint_id=folder)
set_state_dict(*resumed, model_state_dict=state["model"], optim_state_dict=state["optimiser"])
assert_close(step(*resumed, mine[1]), expected[1])

print(f"rank {rank} agrees, over {dist.get_backend_config()}")
dist.destroy_process_group()
