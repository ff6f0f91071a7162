"""Train a small transformer block on simulated gcu300, beside the same block on the CPU."""

import copy
import sys
import warnings

import torch
from torch import Tensor, nn

import flagreg

VOCABULARY, WIDTH, HEADS = 32, 32, 2


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embed = nn.Embedding(VOCABULARY, WIDTH)
        self.norm = nn.LayerNorm(WIDTH)
        self.qkv = nn.Linear(WIDTH, 3 * WIDTH, bias=False)
        self.mlp = nn.Sequential(
            nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 2 * WIDTH), nn.GELU(), nn.Linear(2 * WIDTH, WIDTH)
        )
        self.head = nn.Linear(WIDTH, VOCABULARY)

    def forward(self, tokens: Tensor) -> Tensor:
        x = self.embed(tokens)
        q, k, v = self.qkv(self.norm(x)).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        weights = (q @ k.mT / q.size(-1) ** 0.5).softmax(-1)
        x = x + (weights @ v).transpose(1, 2).flatten(2)
        return self.head(x + self.mlp(x))


def train(model: nn.Module, tokens: Tensor, steps: int = 5) -> list[float]:
    """Learn to predict each token's successor in the vocabulary."""
    targets = (tokens + 1) % VOCABULARY
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
    losses = []
    for _ in range(steps):
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(tokens).flatten(0, 1), targets.flatten())
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


def main() -> int:
    warnings.filterwarnings("ignore", module="triton")  # FlagGems uses deprecated Triton features
    torch.manual_seed(0)
    reference, tokens = Block(), torch.randint(VOCABULARY, (4, 8))
    with flagreg.activate("gcu300", simulate=True, record=True, strict=True) as act:
        model = copy.deepcopy(reference).to(act.device)
        losses = train(model, tokens.to(act.device))
    print(act.report(), end="\n\n")

    print("step  loss on the simulator  loss on the CPU")
    for step, (ours, theirs) in enumerate(zip(losses, train(reference, tokens), strict=True), 1):
        print(f"{step:<4}  {ours:<21.6f}  {theirs:.6f}")
    pairs = zip(model.parameters(), reference.parameters(), strict=True)
    difference = torch.stack([(a.cpu() - b).abs().max() for a, b in pairs]).max().item()
    matches = difference < 1e-4
    verdict = "matches" if matches else "DOES NOT match"
    print(f"\nThe simulator {verdict} the CPU: the weights differ by at most {difference:.1e}.")
    return int(not matches)


if __name__ == "__main__":
    sys.exit(main())
