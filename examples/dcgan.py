"""Train a small DCGAN, and picture its samples beside real images."""

import torch
import torch.nn.functional as F
from _images import batches, load, make_parser
from matplotlib.figure import Figure
from torch import nn

from gradsan.recipes import dcgan_init

LATENT, WIDTH, BATCH = 32, 32, 32


def networks(side):
    def up(*sizes):
        return [nn.ConvTranspose2d(*sizes, bias=False), nn.BatchNorm2d(sizes[1]), nn.ReLU()]

    generator = nn.Sequential(
        *up(LATENT, 2 * WIDTH, side // 4),
        *up(2 * WIDTH, WIDTH, 4, 2, 1),
        nn.ConvTranspose2d(WIDTH, 1, 4, 2, 1, bias=False),
        nn.Tanh(),
    )
    discriminator = nn.Sequential(
        nn.Conv2d(1, WIDTH, 4, 2, 1, bias=False),
        nn.LeakyReLU(0.2),
        nn.Conv2d(WIDTH, 2 * WIDTH, 4, 2, 1, bias=False),
        nn.BatchNorm2d(2 * WIDTH),
        nn.LeakyReLU(0.2),
        nn.Conv2d(2 * WIDTH, 1, side // 4, bias=False),
    )
    return generator.apply(dcgan_init), discriminator.apply(dcgan_init)


def fit(generator, discriminator, train, epochs):
    g_optimizer = torch.optim.Adam(generator.parameters(), lr=2e-4, betas=(0.5, 0.999))
    d_optimizer = torch.optim.Adam(discriminator.parameters(), lr=2e-4, betas=(0.5, 0.999))
    for epoch in range(1, epochs + 1):
        for real, _ in batches(train, BATCH):
            fake = generator(torch.randn(BATCH, LATENT, 1, 1))

            # softplus(-logit) is the cross-entropy against "real", and softplus(logit) against "fake".
            d_optimizer.zero_grad()
            d_loss = F.softplus(-discriminator(real)).mean() + F.softplus(discriminator(fake.detach())).mean()
            d_loss.backward()
            d_optimizer.step()

            # The discriminator runs again: its step has overwritten the weights that the first graph saved.
            g_optimizer.zero_grad()
            g_loss = F.softplus(-discriminator(fake)).mean()
            g_loss.backward()
            g_optimizer.step()
        print(f"epoch {epoch:2}  loss: discriminator {d_loss.item():.3f}, generator {g_loss.item():.3f}", flush=True)


def describe(name, images, train):
    """Print how far the images lie from their nearest training image, and how they spread over its classes."""
    distances, nearest = torch.cdist(images.flatten(1), train[0].flatten(1)).min(1)
    shares = 100 * train[1][nearest].bincount(minlength=10) / len(images)
    print(
        f"{name:9}  distance to the nearest training image {distances.mean():.2f},",
        f"classes {shares.min():.1f}% to {shares.max():.1f}% each",
    )


def plot(panels, path):
    figure = Figure(figsize=(7, 3.8), layout="constrained")
    for axes, (title, images) in zip(figure.subplots(1, 2), panels.items(), strict=True):
        tiles = F.pad(images[:64, 0], (1, 1, 1, 1), value=-1).unflatten(0, (8, 8))
        axes.imshow(tiles.transpose(1, 2).flatten(2).flatten(0, 1), cmap="gray_r", vmin=-1, vmax=1)
        axes.set_title(title)
        axes.set_axis_off()
    figure.savefig(path)
    print(f"saved {path}")


def main():
    parser = make_parser(__doc__, epochs=60, out="dcgan.png")
    parser.add_argument("--seed", type=int, default=0, help="for the weights, the noise and the order of batches")
    args = parser.parse_args()
    train, (held_out, _) = load(args)

    torch.manual_seed(args.seed)
    generator, discriminator = networks(side=held_out.shape[-1])
    fit(generator, discriminator, train, args.epochs)
    with torch.no_grad():
        samples = generator.eval()(torch.randn(1000, LATENT, 1, 1))

    panels = {"generated": samples, "held-out": held_out[:1000]}
    for name, images in panels.items():
        describe(name, images, train)
    # The baseline: each pixel has the right distribution, and no image has a shape.
    describe("shuffled", held_out[:1000].gather(0, torch.rand_like(held_out[:1000]).argsort(0)), train)
    plot(panels, args.out)


if __name__ == "__main__":
    main()
