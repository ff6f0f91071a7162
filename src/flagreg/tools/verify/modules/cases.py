"""Turns the entries of `module_db` and `optim_db` into work that can run on any device."""

import copy
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from flagreg.compat import torch_runtime
from flagreg.compat.torch_runtime import tree_leaves
from flagreg.errors import ActivationError

Values = dict[str, Tensor]
Move = Callable[[Tensor], Tensor]

_STEPS = 3
_PARAMETERS = (5, 3), (4, 7)


@dataclass(frozen=True)
class Case:
    text: str
    run: Callable[[Move], Values]
    """Takes what puts a tensor on a device in some precision. It changes nothing of its own."""
    is_sparse: bool = False


@cache
def entries() -> dict[str, Callable[[], Iterator[Case]]]:
    """What lists the cases of each module and optimiser, such as `nn.LSTM` or `optim.AdamW`."""
    try:
        modules, optimisers = torch_runtime.module_infos(), torch_runtime.optimizer_infos()
    except ImportError as error:
        raise ActivationError(
            f"PyTorch's databases of modules cannot be imported: {error}"
        ) from None
    found = {info.name: partial(_of_module, info) for info in modules}
    return {**found, **{f"optim.{i.name}": partial(_of_optimiser, i) for i in optimisers}}


def _of_module(info: Any) -> Iterator[Case]:
    for training in (True, False)[: 1 + info.train_and_eval_differ]:
        options = {"device": "cpu", "dtype": torch.float32, "requires_grad": True}
        for sample in info.module_inputs_func(info, training=training, **options):
            if (inputs := sample.forward_input) is None:
                continue
            given = sample.constructor_input
            module = info.module_cls(*given.args, **given.kwargs).train(training)
            call = inputs.args, inputs.kwargs
            text = f"{type(module).__name__}({_shown(given)})({_shown(inputs)})"
            is_sparse = bool(given.kwargs.get("sparse"))
            run = partial(_run_module, module, call)
            yield Case(
                f"{text}{'' if training else ' in eval mode'}", partial(run, True), is_sparse
            )
            if not training:  # transformers take another path then
                yield Case(f"{text} in eval mode, with no gradients", partial(run, False))


def _shown(inputs: Any) -> str:
    def brief(value: Any) -> str:
        if isinstance(value, Tensor):
            return f"{str(value.dtype).removeprefix('torch.')}{list(value.shape)}"
        if isinstance(value, list | tuple):
            return f"({', '.join(map(brief, value))})"
        return getattr(value, "__name__", type(value).__name__) if callable(value) else repr(value)

    named = (f"{name}={brief(value)}" for name, value in inputs.kwargs.items())
    return ", ".join([*map(brief, inputs.args), *named])


def _run_module(original: nn.Module, call: Any, with_gradients: bool, move: Move) -> Values:
    leaves: list[Tensor] = []

    def placed(value: Any, move: Move) -> Any:
        if isinstance(value, PackedSequence):  # its sizes stay on the CPU
            orders = placed([value.sorted_indices, value.unsorted_indices], move)
            return PackedSequence(placed(value.data, move), value.batch_sizes, *orders)
        if isinstance(value, dict):
            return {name: placed(item, move) for name, item in value.items()}
        if isinstance(value, list | tuple):
            return type(value)(placed(item, move) for item in value)
        if not isinstance(value, Tensor):
            return value
        leaves.append(leaf := move(value.detach()).requires_grad_(value.requires_grad))
        return leaf.clone()  # a module may work in place

    if any(map(nn.parameter.is_lazy, (*original.parameters(), *original.buffers()))):
        args, kwargs = placed(call, Tensor.clone)
        original(*args, **kwargs)
        leaves.clear()
    module = torch_runtime.with_tensors(copy.deepcopy(original), move)
    with torch.set_grad_enabled(with_gradients):
        args, kwargs = placed(call, move)
        results = [
            each for each in tree_leaves(module(*args, **kwargs)) if isinstance(each, Tensor)
        ]
    if outputs := [each for each in results if each.requires_grad]:
        torch.autograd.backward(outputs, [move(_drawn(each.shape)).to(each) for each in outputs])
    found = {f"result[{n}]": each for n, each in enumerate(results)} | dict(module.named_buffers())
    sources = {f"input[{n}]": each for n, each in enumerate(leaves)} | dict(
        module.named_parameters()
    )
    return found | {f"{name}.grad": t.grad for name, t in sources.items() if t.grad is not None}


def _drawn(shape: Any, seed: int = 0) -> Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed), device="cpu")


def _of_optimiser(info: Any) -> Iterator[Case]:
    ways = [way for way in info.supported_impls if way != "differentiable"]
    for sample in info.optim_inputs_func(device="cpu"):
        for way in (None, *ways):
            options = sample.kwargs | {each: each == way for each in ways}
            text = f"{info.name}({', '.join(f'{k}={v!r}' for k, v in options.items())})"
            yield Case(
                text, partial(_run_optimiser, info, options), info.only_supports_sparse_grads
            )


def _run_optimiser(info: Any, options: dict[str, Any], move: Move) -> Values:
    weights = [move(_drawn(shape, 1)).requires_grad_() for shape in _PARAMETERS]
    scales = [move(1 + _drawn(shape, 2).abs()) for shape in _PARAMETERS]
    before = [weight.detach().clone() for weight in weights]
    optimiser = info.optim_cls(weights, **copy.deepcopy(options))

    def loss() -> Tensor:
        optimiser.zero_grad()
        pairs = zip(weights, scales, strict=True)
        (total := torch.stack([(scale * w * w).sum() for w, scale in pairs]).sum()).backward()
        for weight in weights if info.only_supports_sparse_grads else ():
            weight.grad = weight.grad.to_sparse()  # type: ignore[union-attr]
        return total

    for _ in range(_STEPS):
        optimiser.step(loss)
    # A weight is so much larger than its change that a wrong step would not show in it.
    changes = zip(weights, before, strict=True)
    return {f"the change of weight {n}": new - old for n, (new, old) in enumerate(changes)}
