"""Run by test_backend_distributed.py under torchrun. Each rank saves what it saw, for the tests."""

import contextlib
import datetime
import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as collectives
import torch.distributed.checkpoint as checkpoint
import torch.nn.functional as F
from llama import batch, make_llama, train
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.nn.parallel import DistributedDataParallel

import graphopt
from graphopt import backend

RANK = int(os.environ["RANK"])
RULE = "distributed.quantize_before_all_gather"
STEPS = 4
# The second is its name in older releases of PyTorch.
all_gather = getattr(collectives, "all_gather_single", None) or collectives.all_gather_tensor


def compiled(model, **options):
    torch._dynamo.reset()
    backend.clear_report()
    return torch.compile(model, backend="graphopt", options=options)


@contextlib.contextmanager
def traffic():
    """Gives the bytes of each all-gather that gloo is asked for, and the number of all-reduces."""
    seen = {}
    with torch.profiler.profile(record_shapes=True) as profile:
        yield seen
    sizes = {"unsigned char": 1, "c10::BFloat16": 2, "float": 4}
    events = profile.profiler.kineto_results.events()
    seen["gathered"] = [
        torch.Size(event.shapes()[0]).numel() * sizes[event.dtypes()[0]]
        for event in events
        if event.name() == "gloo:all_gather"
    ]
    seen["reduces"] = sum(event.name() == "gloo:all_reduce" for event in events)


def gather(x, dim=0):
    return all_gather(x, dim, dist.group.WORLD)


def quantize(x, scale):
    return (x.float() * scale).clamp(-448, 448).to(torch.float8_e4m3fn)


def data_parallel(**options):
    model = make_llama(depth=1)
    # Buckets this small make Dynamo cut the graph.
    dist._DEFAULT_FIRST_BUCKET_BYTES = 16384
    wrapped = compiled(DistributedDataParallel(model, bucket_cap_mb=0.02), **options)
    losses = train(wrapped, [[x.chunk(2)[RANK] for x in batch(i)] for i in range(STEPS)])
    return {
        "losses": losses,
        "weights": model.state_dict(),
        "state": backend.fp8_state_dict(wrapped),
        "graphs": len(backend.report().graphs),
    }


def gathers():
    def reduced(scale):
        return collectives.all_reduce(scale, "min", dist.group.WORLD)

    def both_dtypes(x, scale):
        whole = gather(x)
        return quantize(whole, reduced(scale)).float() + whole

    def current(x, _):
        whole = gather(x)
        return quantize(whole, 448 / whole.abs().max().float())

    functions = {
        "reduced": lambda x, scale: quantize(gather(x), reduced(scale)),
        "columns": lambda x, scale: quantize(gather(x, 1).t(), reduced(scale)),
        "constant": lambda x, _: quantize(gather(x), 3.0),
        "current": current,
        "input": lambda x, scale: quantize(gather(x), scale),
        "local_amax": lambda x, _: quantize(gather(x), 448 / x.abs().max().float()),
        "rank_constant": lambda x, _: quantize(gather(x), 3.0 + dist.get_rank()),
        "both_dtypes": both_dtypes,
    }
    torch.manual_seed(RANK)
    inputs = torch.randn(8, 16, dtype=torch.bfloat16), torch.tensor(5.0 + RANK)
    seen = {}
    for name, function in functions.items():
        optimized = compiled(function)
        optimized(*inputs).float()
        with traffic() as sent:
            result = optimized(*inputs).float()
        seen[name] = sent | {
            "result": result,
            "expected": function(*inputs).float().clone(),
            "moved": backend.report().rules.get(RULE, 0),
            "report": str(backend.report()),
        }
    return seen


class Sharded(nn.Module):
    def __init__(self):
        super().__init__()
        self.up = nn.Parameter(torch.randn(16, 16, dtype=torch.bfloat16))
        self.down = nn.Parameter(torch.randn(8, 32, dtype=torch.bfloat16))

    def forward(self, x):
        x = F.linear(x, gather(self.up)).relu()
        torch._dynamo.graph_break()
        return F.linear(x, gather(self.down))


def sharded(loaded_scale=None, **options):
    torch.manual_seed(RANK)
    model = Sharded()
    if loaded_scale:
        state = {"scale": torch.tensor(loaded_scale), "amax_history": torch.ones(1)}
        backend.load_fp8_state_dict(model, {f"fp8.up.weight_{k}": v for k, v in state.items()})
    optimized = compiled(model, fp8="delayed", **options)

    def step():
        result = optimized(torch.randn(16, 16, dtype=torch.bfloat16))
        return result.detach(), torch.autograd.grad(result.sum(), list(model.parameters()))

    results = [step(), step()]
    with traffic() as sent:
        results.append(step())
    return sent | {"results": results, "state": backend.fp8_state_dict(model)}


def changing_constant():
    optimized = compiled(lambda x, top: quantize(gather(x), top / 64))
    x = torch.full((8, 16), 1.0 + RANK, dtype=torch.bfloat16)
    tops = (448.0, 448.0 / (1 + RANK), 448.0 / (1 + 3 * RANK))
    return [(optimized(x, top).float(), quantize(gather(x), top / 64).float()) for top in tops]


def uneven_stages(**options):
    stage = nn.Sequential(*(nn.Linear(16, 16) for _ in range(1 + RANK)))
    try:
        compiled(stage, fp8="delayed", **options)(torch.randn(16, 16)).sum().backward()
    except RuntimeError as error:
        return str(error)
    return backend.fp8_state_dict(stage)["fp8.0.grad_amax_history"].count_nonzero().item()


class Trainer:
    """As torchtitan's: each block is compiled and sharded, and only then gets its weights."""

    def __init__(self, recipe, in_fp8):
        with torch.device("meta"):
            self.model = model = make_llama()
        policy = MixedPrecisionPolicy(torch.bfloat16, torch.float32, cast_forward_inputs=False)
        for block in model.blocks:
            block.compile(backend="graphopt", options={"fp8": recipe})
            fully_shard(block, mp_policy=policy)
        fully_shard(model, mp_policy=policy)
        self.layers = backend.gather_in_fp8(model) if in_fp8 else []
        model.to_empty(device="cpu")
        model.frequencies.copy_(make_llama().frequencies)
        torch.manual_seed(RANK)
        for weight in model.parameters():
            weight.to_local().detach().normal_(1 if weight.dim() == 1 else 0, 0.1)
        self.optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)

    def step(self, number):
        self.optimizer.zero_grad()
        loss = self.model(*(x.chunk(2)[RANK] for x in batch(number)))
        loss.backward()
        self.optimizer.step()
        return loss.item()

    def state(self):
        model, optimizer = get_state_dict(self.model, self.optimizer)
        return {"model": model, "optimizer": optimizer, "fp8": backend.fp8_state_dict(self.model)}

    def resume(self, folder):
        checkpoint.load(state := self.state(), checkpoint_id=folder)
        set_state_dict(
            self.model,
            self.optimizer,
            model_state_dict=state["model"],
            optim_state_dict=state["optimizer"],
        )
        backend.load_fp8_state_dict(self.model, state["fp8"])


def fully_sharded(recipe, folder):
    torch._dynamo.reset()
    seen = {}
    for in_fp8 in (False, True):
        trainer = Trainer(recipe, in_fp8)
        losses = [trainer.step(0), trainer.step(1)]
        if in_fp8:
            checkpoint.save(trainer.state(), checkpoint_id=folder / recipe)
        with traffic() as sent:
            losses.append(trainer.step(2))
        seen["fp8" if in_fp8 else "bf16"] = sent | {"losses": [*losses, trainer.step(3)]}
    seen["layers"] = trainer.layers
    seen["types"] = {
        (type(x).__name__, type(x.to_local()).__name__, str(x.dtype))
        for x in map(trainer.model.state_dict().get, dict(trainer.model.named_parameters()))
    }
    resumed = Trainer(recipe, True)
    resumed.resume(folder / recipe)
    return seen | {"resumed": [resumed.step(2), resumed.step(3)]}


class Once(nn.Linear):
    def forward(self, x):
        return super().forward(x)


class Twice(nn.Linear):
    def forward(self, x):
        return super().forward(x) * self.weight.mean()


def gathered_alone(layer, recipe="current", in_fp8=True):
    """Gives a result and a gradient, or else the error."""
    model = compiled(fully_shard(layer), fp8=recipe)
    try:
        if in_fp8:
            backend.gather_in_fp8(model)
        result = model(torch.linspace(-1, 1, 64).view(4, 16))
    except graphopt.Error as error:
        return str(error)
    result.square().sum().backward()
    return result.detach(), layer.weight.grad.to_local()


def audited_while_gathered():
    model = compiled(fully_shard(Once(16, 16)), fp8="current", fp8_audit=True)
    backend.gather_in_fp8(model)
    model(torch.ones(4, 16))
    return backend.audit(model).data["findings"]


def uneven_shards(in_fp8):
    torch.manual_seed(0)
    return gathered_alone(Once(16, 17), in_fp8=in_fp8)


def main(folder):
    timeout = datetime.timedelta(minutes=1)
    dist.init_process_group("gloo", f"file://{folder}/store", timeout, world_size=2, rank=RANK)
    seen = {
        "ddp": data_parallel(),
        "ddp_fp8": data_parallel(fp8="delayed", fp8_skip="head", fp8_reduce_amax=True),
        "gathers": gathers(),
        "sharded": sharded(),
        "sharded_bf16": sharded(disable=[RULE]),
        "resumed_apart": sharded(loaded_scale=(16.0, 1e9)[RANK]),
        "fsdp": {recipe: fully_sharded(recipe, folder) for recipe in ("current", "delayed")},
        "uneven_shards": [uneven_shards(True), uneven_shards(False)],
        "audited_while_gathered": audited_while_gathered(),
        "read_twice": gathered_alone(Twice(16, 16)),
        "by_rows": gathered_alone(nn.Linear(16, 16), "rowwise"),
        "changing_constant": changing_constant(),
        "uneven_stages": [uneven_stages(), uneven_stages(fp8_reduce_amax=True)],
    }
    torch.save(seen, folder / f"{RANK}.pt")
    dist.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
