"""Trains a graph network on a loader's mini-batches of small molecules, fused and plain."""

import argparse
import copy
import sys
import time
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.data import DataLoader

sys.path.insert(0, str(Path(__file__).parent.parent))  # so that a checkout needs no install
from numba_gelu_sum import gelu_scatter_mean, gelu_scatter_sum, group

KINDS, HIDDEN, LAYERS = 8, 160, 4


class Graphs(NamedTuple):
    """One molecule, or a batch of them as one graph."""

    atoms: Tensor
    bonds: Tensor
    edge_index: Tensor
    molecule: Tensor  # that each atom belongs to
    labels: Tensor


def random_molecule() -> Graphs:
    """A chain of atoms. Its label is the share of its bonds that join two of one kind."""
    atoms = torch.randint(KINDS, (int(torch.randint(8, 40, ())),))
    chain = torch.stack([torch.arange(len(atoms) - 1), torch.arange(1, len(atoms))])
    edge_index, label = torch.cat([chain, chain.flip(0)], 1), (atoms[1:] == atoms[:-1]).float()
    bonds = torch.randint(KINDS, edge_index.shape[1:])
    return Graphs(atoms, bonds, edge_index, torch.zeros_like(atoms), label.mean()[None])


def collate(molecules: list[Graphs]) -> Graphs:
    atoms, bonds, edges, _, labels = zip(*molecules, strict=True)
    lengths = torch.tensor([len(each) for each in atoms])
    starts = lengths.cumsum(0) - lengths
    edge_index = torch.cat([each + start for each, start in zip(edges, starts, strict=True)], 1)
    molecule = torch.repeat_interleave(lengths)
    return Graphs(torch.cat(atoms), torch.cat(bonds), edge_index, molecule, torch.cat(labels))


class Network(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.atoms, self.head = nn.Embedding(KINDS, HIDDEN), nn.Linear(HIDDEN, 1)
        self.bonds = nn.ModuleList(nn.Embedding(KINDS, HIDDEN) for _ in range(LAYERS))
        self.updates = nn.ModuleList(nn.Linear(HIDDEN, HIDDEN) for _ in range(LAYERS))

    def forward(self, batch: Graphs, fused: bool) -> Tensor:
        x, (source, target), molecules = (
            self.atoms(batch.atoms),
            batch.edge_index,
            len(batch.labels),
        )
        if fused:  # once for all layers
            sources, targets = group(source, len(x)), group(target, len(x))
        for bonds, update in zip(self.bonds, self.updates, strict=True):
            if fused:
                messages = gelu_scatter_sum(x, targets, source=sources, bias=bonds(batch.bonds))
            else:
                each = F.gelu(x.index_select(0, source) + bonds(batch.bonds))
                messages = torch.zeros_like(x).index_add_(0, target, each)
            x = update(x + messages)
        if fused:
            return self.head(gelu_scatter_mean(x, batch.molecule, molecules))[:, 0]
        sums = x.new_zeros(molecules, HIDDEN).index_add_(0, batch.molecule, F.gelu(x))
        return self.head(sums / batch.molecule.bincount(minlength=molecules)[:, None])[:, 0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--batch", type=int, default=128, help="molecules in a step")
    parser.add_argument("--steps", type=int, default=100)
    options = parser.parse_args()
    torch.manual_seed(0)
    dataset: Any = [random_molecule() for _ in range(options.batch * options.steps)]
    models = {"eager": (first := Network().to(options.device)), "fused": copy.deepcopy(first)}
    optimisers = {name: torch.optim.SGD(one.parameters(), 0.003) for name, one in models.items()}

    losses: dict[str, list[float]] = {name: [] for name in models}
    seconds: dict[str, list[float]] = {name: [] for name in models}
    for loaded in DataLoader(dataset, options.batch, shuffle=True, collate_fn=collate):
        batch = Graphs(*(one.to(options.device) for one in loaded))
        models = dict(reversed(models.items()))  # whichever goes first meets the new sizes
        for name, model in models.items():
            start = time.perf_counter()
            loss = F.mse_loss(model(batch, fused=name == "fused"), batch.labels)
            optimisers[name].zero_grad()
            loss.backward()
            optimisers[name].step()
            losses[name].append(loss.item())  # this waits for the GPU
            seconds[name].append(time.perf_counter() - start)

    torch.testing.assert_close(losses["fused"], losses["eager"], rtol=1e-3, atol=1e-5)
    print(f"The losses match the plain model's: {losses['fused'][0]:.3f} to {loss.item():.3f}.")
    print(f"The median step, on {options.batch} molecules, on {options.device}:")
    for name, each in seconds.items():
        print(f"  {name}: {1e3 * torch.tensor(each).median():.2f} ms")


if __name__ == "__main__":
    main()
