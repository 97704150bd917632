"""The training loops that overhead.py times. Each calls `tick` once before its first step and after every step."""

import tempfile

import torch
import torch.nn.functional as F
from torch import nn


def train(model, loss_of, steps, tick, *, clips=False):
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    tick()
    for _ in range(steps):
        loss = loss_of()
        optimizer.zero_grad()
        loss.backward()
        if clips:
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        tick()


def rnn(steps, tick, length=100):
    inner, outer = nn.Linear(32, 32), nn.Linear(32, 32)
    sequence, target = torch.randn(length, 8, 32), torch.randn(8, 32)

    def loss_of():
        state = torch.zeros(8, 32)
        for x in sequence:
            state = torch.tanh(outer(x) + inner(state))
        return F.mse_loss(state, target)

    train(nn.ModuleList([inner, outer]), loss_of, steps, tick)


def mlp(steps, tick):
    layers = nn.Linear(64, 128), nn.ReLU(inplace=True), nn.Linear(128, 128), nn.ReLU(inplace=True), nn.Linear(128, 10)
    model = nn.Sequential(*layers)
    batches, labels = torch.randn(64, 64, 64), torch.randint(10, (64, 64))
    order = (index % 64 for index in range(steps))

    def loss_of():
        index = next(order)
        return F.cross_entropy(model(batches[index]), labels[index])

    train(model, loss_of, steps, tick)


def cnn(steps, tick):
    blocks = [
        nn.Sequential(nn.Conv2d(32 if index else 3, 32, 3, padding=1), nn.BatchNorm2d(32), nn.ReLU())
        for index in range(6)
    ]
    model = nn.Sequential(*blocks, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(32, 10))
    train(model, lambda: F.cross_entropy(model(torch.randn(8, 3, 32, 32)), torch.randint(10, (8,))), steps, tick)


def transformer(steps, tick, wrap=lambda model: model):
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(128, 4, 256, batch_first=True), 4)
    model = wrap(nn.Sequential(nn.Embedding(100, 128), encoder, nn.Linear(128, 100)))

    def loss_of():
        tokens = torch.randint(100, (8, 64))
        return F.cross_entropy(model(tokens).flatten(0, 1), tokens.flatten())

    train(model, loss_of, steps, tick)


def compiled(steps, tick):
    def compile_now(model):
        fast = torch.compile(model)
        fast(torch.randint(100, (8, 64))).sum().backward()
        return fast

    transformer(steps, tick, compile_now)


def ddp(steps, tick):
    transformer(steps, tick, nn.parallel.DistributedDataParallel)


def distilgpt2(steps, tick):
    import transformers

    class Ticks(transformers.TrainerCallback):
        def on_train_begin(self, *args, **kwargs):
            tick()

        def on_step_end(self, *args, **kwargs):
            tick()

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    model = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    rows = [{"input_ids": ids, "labels": ids} for ids in torch.randint(50_000, (64, 32), device="cpu")]
    with tempfile.TemporaryDirectory() as folder:
        options = transformers.TrainingArguments(
            folder,
            max_steps=steps,
            per_device_train_batch_size=2,
            use_cpu=torch.get_default_device().type == "cpu",
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
            dataloader_pin_memory=False,
        )
        trainer = transformers.Trainer(model, options, train_dataset=rows, callbacks=[Ticks()])
        trainer.remove_callback(transformers.PrinterCallback)
        trainer.train()


def many_parameters(steps, tick, count):
    model = nn.ModuleList(nn.Linear(8, 8) for _ in range(count))

    def loss_of():
        return torch.stack([layer(torch.ones(8)) for layer in model]).square().mean()

    train(model, loss_of, steps, tick, clips=True)


def many_tensors(steps, tick):
    many_parameters(steps, tick, 5000)


def many_findings(steps, tick, count):
    """Each line of the loss has a hidden write of its own."""
    lines = "".join("h = torch.tanh(layer(h)); h.data.mul_(0.5)\n" for _ in range(count))
    layer, code = nn.Linear(8, 8), compile(lines, "<faults>", "exec")

    def loss_of():
        space = {"__name__": "__main__", "torch": torch, "layer": layer, "h": torch.ones(8)}
        exec(code, space)
        return space["h"].sum()

    train(layer, loss_of, steps, tick)
