"""What the tests of `fast-launch` share."""

import torch
from support import write_overlay

import flagreg

X = torch.linspace(-4, 4, 96).view(8, 12)


def cache_of(activation):
    return activation._installation.replay_cache


def patch(capacity=4096):
    body = f'[[patch]]\nname = "fast-launch"\ncapacity = {capacity}\nreason = "It is faster."\n'
    return f"{body}compiled = true\n"


def repairing(target, more=""):
    """The bundled manifest, with every call repaired that can be."""
    body = patch() + more
    activation = target.activate(f'{body}[provider]\nrepairs = "always"\n')
    return activation, cache_of(activation)


def fast(target, capacity=4096, more=""):
    """With no exclusions in the way. Returns the activation, and what the patch remembers."""
    body = patch(capacity)
    path = write_overlay(target.folder, body + more, target.manifest)
    activation = flagreg.activate(path, simulate=target.simulated, strict=True)
    return activation, cache_of(activation)


def bits(result):
    results = result if isinstance(result, tuple | list) else [result]
    return [
        (t.dtype, t.shape, t.stride(), t.cpu().flatten().clone().view(torch.uint8).tolist())
        for t in results
    ]


def replays_like_stock(cache, call, make):
    """The trace is made from other tensors than it is then used on."""
    kept = [make() for _ in range(3)]
    for operands in kept[:2]:
        call(*operands)
    state = torch.get_rng_state()
    with cache.paused():
        expected = bits(call(*make()))
    torch.set_rng_state(state)
    table = cache.compiled
    operands, before = make(), table.replays
    result = call(*operands)
    replayed = table.replays > before
    assert bits(result) == expected
    return replayed


CALLS = {
    "two tensors": lambda x, y: x - y,
    "a number": lambda x, y: torch.sub(x, 2.5, alpha=3),
    "broadcast": lambda x, y: x.t() - y[:, 0],
    "in place": lambda x, y: x[:, ::2].mul_(y[:, 1::2]),
    "out": lambda x, y: torch.exp(x, out=y),
    "one tensor twice": lambda x, y: x.add_(x),
    "gelu": lambda x, y: torch.nn.functional.gelu(x),
    "a cast": lambda x, y: x.half(),
    "an offset pointer": lambda x, y: x.flip(0, 1),
    "softmax": lambda x, y: x.softmax(1),
    "two launches": lambda x, y: x.sum(),
    "a view of the result": lambda x, y: x.mean(1),
    "several results": lambda x, y: torch.native_layer_norm(x, [12], y[0], y[1], 1e-5),
    "a factory": lambda x, y: torch.ones(5, device=x.device),
    "a call to another op": lambda x, y: x.t().softmax(0),
}
