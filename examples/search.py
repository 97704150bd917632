"""Search for a cell, retrain it from scratch beside random cells, and draw it.

python examples/search.py                          # GDAS on scikit-learn's digits
python examples/search.py --method darts2 --quick  # a few seconds, to see that it runs
python examples/search.py --data cifar10 --device cuda --checkpoint cifar.pt  # the published search
"""

import argparse
import dataclasses
import sys
import time
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import DataLoader, Subset, TensorDataset, random_split

from gradsan.recipes.search import Genotype, Network, SearchNetwork, Settings, run_search

try:
    from matplotlib.figure import Figure
    from sklearn.datasets import load_digits
except ImportError as error:
    sys.exit(f"{error}. Install the examples' packages: pip install scikit-learn matplotlib")

BATCH = 64


@dataclasses.dataclass(frozen=True)
class Retraining:
    cells: int
    channels: int
    epochs: int
    lr: float


DIGITS_RETRAINING = Retraining(cells=3, channels=8, epochs=15, lr=0.1)
CIFAR10_RETRAINING = Retraining(cells=20, channels=36, epochs=600, lr=0.025)


def digits():
    images, labels = load_digits(return_X_y=True)
    images = torch.tensor(images, dtype=torch.float32).view(-1, 1, 8, 8) / 8 - 1
    data = TensorDataset(images, torch.tensor(labels))
    return random_split(data, [0.8, 0.2], generator=torch.Generator().manual_seed(0))


def cifar10(folder):
    try:
        from torchvision import datasets, transforms
    except ImportError:
        sys.exit("--data cifar10 needs torchvision. Install the build that matches your torch: pip install torchvision")
    plain = [transforms.ToTensor(), transforms.Normalize((0.4914, 0.4822, 0.4465), (0.2470, 0.2435, 0.2616))]
    augmented = [transforms.RandomCrop(32, padding=4), transforms.RandomHorizontalFlip(), *plain]
    return (
        datasets.CIFAR10(folder, train=True, download=True, transform=transforms.Compose(augmented)),
        datasets.CIFAR10(folder, train=False, download=True, transform=transforms.Compose(plain)),
    )


def retrain(genotype, plan, train, test, device, seed):
    """Held-out accuracy of the genotype's network, trained from scratch, and its number of weights."""
    torch.manual_seed(seed)
    model = Network(genotype, len(train[0][0]), 10, cells=plan.cells, channels=plan.channels).to(device)
    loader = DataLoader(train, BATCH, shuffle=True, drop_last=True)
    optimizer = torch.optim.SGD(model.parameters(), plan.lr, momentum=0.9, weight_decay=3e-4)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, plan.epochs * len(loader))
    for epoch in range(1, plan.epochs + 1):
        for images, labels in loader:
            optimizer.zero_grad()
            loss = nn.functional.cross_entropy(model(images.to(device)), labels.to(device))
            loss.backward()
            nn.utils.clip_grad_norm_(model.parameters(), 5)
            optimizer.step()
            schedule.step()
        if epoch % 5 == 0:
            print(f"  epoch {epoch}/{plan.epochs}  loss {loss.item():.3f}", flush=True)
    model.eval()
    with torch.no_grad():
        right = sum((model(x.to(device)).argmax(1).cpu() == y).sum().item() for x, y in DataLoader(test, 256))
    return right / len(test), sum(parameter.numel() for parameter in model.parameters())


def draw_cell(axes, title, nodes):
    """One row a state and one column an edge, so that no arrow crosses a label."""
    states = ["cell k-2", "cell k-1", *(f"node {index}" for index in range(len(nodes)))]
    end = 2 * len(nodes) + 1
    for row, state in enumerate(states):
        start, colour = (0, "#cfe8cf") if row < 2 else (2 * row - 4, "#cfe0f5")
        axes.barh(row, end - start, 0.36, start, color=colour)
        axes.text(end - 0.1, row, state, ha="right", va="center", fontsize=9)
    for index, edges in enumerate(nodes):
        for slot, (name, source) in enumerate(edges):
            x, row = 2 * index + slot + 0.5, index + 2
            axes.plot(x, source, "o", color="#333333", markersize=5)
            axes.annotate("", (x, row - 0.18), (x, source), arrowprops={"arrowstyle": "-|>", "color": "#333333"})
            backing = {"color": "white", "pad": 0.5}
            axes.text(x, row - 0.68 + 0.2 * slot, name, ha="center", va="center", fontsize=8, bbox=backing)
    axes.set(title=title, xlim=(-0.4, end + 0.2), ylim=(len(states) - 0.6, -0.4))
    axes.axis("off")


def draw(genotype, caption, path):
    figure = Figure(figsize=(11, 4.8), layout="constrained")
    left, right = figure.subplots(1, 2)
    draw_cell(left, "normal cell", genotype.normal)
    draw_cell(right, "reduction cell", genotype.reduction)
    figure.supxlabel(f"A node sums its two arrows, and the cell's output joins the nodes. {caption}", fontsize=9)
    figure.savefig(path, dpi=90)


def parse():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--method", choices=["gdas", "darts1", "darts2"], default="gdas")
    parser.add_argument("--data", choices=["digits", "cifar10"], default="digits")
    parser.add_argument("--data-dir", default="data", help="where torchvision keeps CIFAR-10")
    parser.add_argument("--epochs", type=int, help="epochs of search")
    parser.add_argument("--retrain-epochs", type=int, help="epochs of retraining, for each cell")
    parser.add_argument("--random-cells", type=int, default=3, help="random cells to retrain for comparison")
    parser.add_argument("--quick", action="store_true", help="a tiny network on 256 images")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--checkpoint", type=Path, help="save the search here, and resume it if the file exists")
    parser.add_argument("--genotype", type=Path, help="save the found cell here, as JSON")
    parser.add_argument("--out", type=Path, default=Path("search.png"), help="save the picture here")
    args = parser.parse_args()
    for name, least in (("epochs", 1), ("retrain_epochs", 1), ("random_cells", 0)):
        if getattr(args, name) is not None and getattr(args, name) < least:
            parser.error(f"--{name.replace('_', '-')} must be at least {least}")
    for path in (args.genotype, args.out):
        if path and not path.parent.is_dir():
            parser.error(f"{path.parent} is not a directory")
    return args


def main():
    args = parse()
    if args.data == "cifar10":
        train, test = cifar10(args.data_dir)
        settings, plan = Settings.published(args.method), CIFAR10_RETRAINING
    else:
        train, test = digits()
        # A few hundred steps, against the papers' tens of thousands, need larger rates. A DARTS step costs more.
        epochs = 40 if args.method == "gdas" else 10
        settings = Settings(method=args.method, epochs=epochs, cells=3, channels=8, lr=0.05, alpha_lr=3e-3)
        plan = DIGITS_RETRAINING
    if args.quick:
        train, test = Subset(train, range(256)), Subset(test, range(64))
        settings = dataclasses.replace(settings, epochs=2, cells=3, channels=2, nodes=2)
        plan = dataclasses.replace(plan, epochs=1, cells=3, channels=2)
    settings = dataclasses.replace(settings, epochs=args.epochs or settings.epochs)
    plan = dataclasses.replace(plan, epochs=args.retrain_epochs or plan.epochs)

    def show(epoch):
        losses = f"train loss {epoch.train_loss:.3f}  valid loss {epoch.valid_loss:.3f}"
        print(f"search epoch {epoch.number}/{settings.epochs}  {losses}", flush=True)

    # The search sees only the training images: half for the weights, half for the architecture.
    torch.manual_seed(args.seed)
    loaders = [DataLoader(half, BATCH, shuffle=True, drop_last=True) for half in random_split(train, [0.5, 0.5])]
    network = SearchNetwork(len(train[0][0]), 10, settings).to(args.device)
    start = time.process_time()
    try:
        found = run_search(network, *loaders, checkpoint=args.checkpoint, on_epoch=show)
    except ValueError as error:
        sys.exit(str(error))
    print(f"search took {time.process_time() - start:.0f} s of CPU\n{found.to_json()}")
    if args.genotype:
        args.genotype.write_text(found.to_json() + "\n")

    cells = {"found": found}
    for index in range(1, args.random_cells + 1):
        cells[f"random {index}"] = Genotype.random(1000 * args.seed + index, nodes=settings.nodes)
    scores, rows = {}, []
    for name, genotype in cells.items():
        print(f"retraining: {name}", flush=True)
        start = time.process_time()
        scores[name], size = retrain(genotype, plan, train, test, args.device, args.seed)
        rows.append(f"{name:<10}{scores[name]:>9.1%}{size:>10,}{time.process_time() - start:>8.0f}")
    print(f"\n{'cell':<10}{'held out':>9}{'weights':>10}{'CPU s':>8}", *rows, sep="\n")

    draw(found, f"Found by {args.method} on {args.data}; {scores['found']:.1%} held out.", args.out)
    print(f"saved {args.out}")


if __name__ == "__main__":
    main()
