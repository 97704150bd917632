"""Lightning starts the second process itself, by running this script again."""

import sys

import lightning
import torch
from torch import nn


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 4))

    def training_step(self, x):
        h = self.layers(x).sigmoid()
        if mode == "loud" and self.global_step >= 55:
            h -= 0.5  # guilty: loud
        penalty = self.layers[0].weight.norm()
        if mode == "silent":
            penalty = penalty.detach()  # guilty: silent
        loss = (h - x).square().mean() + 0.1 * penalty
        self.log("loss", loss)
        return loss

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=0.01)


mode = sys.argv[1]
torch.manual_seed(0)
model = Model()
trainer = lightning.Trainer(
    accelerator="cpu",
    devices=2,
    strategy="ddp",
    max_steps=60,
    logger=False,
    enable_checkpointing=False,
    enable_progress_bar=False,
    enable_model_summary=False,
)
try:
    trainer.fit(model, torch.utils.data.DataLoader(torch.randn(60 * 6 * 2, 4), batch_size=6))
finally:
    torch.distributed.barrier()  # or the launcher ends one rank as soon as the other fails

if trainer.is_global_zero:
    print("RESULT", torch.cat([p.detach().flatten() for p in model.parameters()]).numpy().tobytes().hex())
