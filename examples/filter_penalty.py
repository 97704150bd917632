"""Penalise each convolution's weakest filters, chosen again each epoch, and plot every filter's norm."""

import torch
import torch.nn.functional as F
from _images import accuracy, batches, load, make_parser
from matplotlib.figure import Figure
from torch import nn

from gradsan.recipes import FilterPenalty


def filter_norms(conv):
    return conv.weight.detach().flatten(1).norm(dim=1)


def mean_norms(penalty):
    """Of the chosen filters, and of the others."""
    norms = torch.cat([filter_norms(conv) for conv in penalty.chosen])
    chosen = torch.tensor([i in picks for conv, picks in penalty.chosen.items() for i in range(conv.out_channels)])
    return norms[chosen].mean().item(), norms[~chosen].mean().item()


def plot(history, penalty, path):
    figure = Figure(figsize=(7, 3.2), layout="constrained")
    panels = figure.subplots(1, len(history), sharey=True)
    for number, (axes, (conv, norms)) in enumerate(zip(panels, history.items(), strict=True), 1):
        picks, lines = penalty.chosen[conv], {}
        for index, curve in enumerate(torch.stack(norms).T.tolist()):
            label, color = ("chosen", "C3") if index in picks else ("others", "C0")
            (lines[label],) = axes.plot(curve, color=color, linewidth=0.8)
        axes.set(title=f"convolution {number}", xlabel="epoch")
        axes.locator_params(axis="x", integer=True)
    panels[0].set_ylabel("L2 norm of each filter")
    figure.legend(lines.values(), lines.keys(), loc="outside right upper")
    figure.savefig(path)
    print(f"saved {path}")


def main():
    parser = make_parser(__doc__, epochs=12, out="filter_penalty.png")
    parser.add_argument("--fraction", type=float, default=0.25, help="share of each layer's filters to penalise")
    parser.add_argument("--strength", type=float, default=0.1, help="the penalty's weight in the loss")
    parser.add_argument("--seed", type=int, default=0, help="for the weights and the order of batches")
    args = parser.parse_args()
    train, test = load(args)

    torch.manual_seed(args.seed)
    first, second = nn.Conv2d(1, 16, 3, padding=1), nn.Conv2d(16, 32, 3, stride=2, padding=1)
    model = nn.Sequential(
        first, nn.ReLU(), second, nn.ReLU(), nn.AdaptiveAvgPool2d(4), nn.Flatten(), nn.Linear(512, 10)
    )
    penalty = FilterPenalty({first: [], second: []})
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
    # The norm's gradient keeps its size near 0, so the filters settle only as the rate falls.
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, args.epochs)

    history = {conv: [filter_norms(conv)] for conv in (first, second)}
    penalty.choose_weakest(args.fraction)
    print("at first  mean norm: chosen {:.4f}, others {:.4f}".format(*mean_norms(penalty)))
    for epoch in range(1, args.epochs + 1):
        penalty.choose_weakest(args.fraction)
        model.train()
        for images, labels in batches(train, 32):
            optimizer.zero_grad()
            loss = F.cross_entropy(model(images), labels) + args.strength * penalty()
            loss.backward()
            optimizer.step()
        schedule.step()
        for conv, norms in history.items():
            norms.append(filter_norms(conv))
        chosen, others = mean_norms(penalty)
        print(
            f"epoch {epoch:2}  mean norm: chosen {chosen:.4f}, others {others:.4f}",
            f" held-out accuracy {accuracy(model, test):.1f}%",
            flush=True,
        )
    plot(history, penalty, args.out)


if __name__ == "__main__":
    main()
