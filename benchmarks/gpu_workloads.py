"""The models that `gpu.py` times. As a program, it takes a workload, a device and a variant, and trains on demand."""

import json
import sys
import time

import torch
import torch.nn.functional as F
from torch import nn

# The device is waited for once in so many steps, so that the host can run ahead as it does in real training.
BLOCK = 4


def mlp():
    model = nn.Sequential(nn.Linear(64, 256), nn.ReLU(True), nn.Linear(256, 256), nn.ReLU(True), nn.Linear(256, 10))
    x, y = torch.randn(256, 64), torch.randint(10, (256,))
    return model, lambda: F.cross_entropy(model(x), y, label_smoothing=0.1)


def resnet50():
    import torchvision

    model = torchvision.models.resnet50().to(memory_format=torch.channels_last)
    x, y = torch.randn(256, 3, 224, 224).contiguous(memory_format=torch.channels_last), torch.randint(1000, (256,))
    return model, lambda: F.cross_entropy(model(x), y)


def gpt2():
    import transformers

    model, x = transformers.GPT2LMHeadModel(transformers.GPT2Config()), torch.randint(32000, (16, 1024))
    return model, lambda: model(input_ids=x, labels=x).loss


def llama_lora():
    import peft
    import transformers

    sizes = {"hidden_size": 2048, "intermediate_size": 5632, "num_hidden_layers": 22, "num_attention_heads": 32}
    base = transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, num_key_value_heads=4, use_cache=False))
    base.bfloat16().gradient_checkpointing_enable()
    model = peft.get_peft_model(base, peft.LoraConfig(r=16, target_modules=["q_proj", "v_proj"]))
    x = torch.randint(32000, (4, 1024))
    return model, lambda: model(input_ids=x, labels=x).loss


# Each with its autocast dtype and its number of steps. The largest comes last, when the others have left the card.
WORKLOADS = {
    "mlp": (mlp, torch.bfloat16, 380),
    "llama-lora": (llama_lora, torch.bfloat16, 84),
    "resnet50": (resnet50, torch.float16, 100),
    "gpt2": (gpt2, torch.bfloat16, 100),
}


def prepare(name, device):
    """A function that takes one training step."""
    build, dtype, _ = WORKLOADS[name]
    torch.manual_seed(0)
    with torch.device(device):
        model, loss = build()
    trained = [p for p in model.train().parameters() if p.requires_grad]
    optimizer = torch.optim.AdamW(trained, 1e-4, fused=True)
    scaler = torch.amp.GradScaler(device, enabled=dtype is torch.float16)

    def step():
        optimizer.zero_grad()
        with torch.autocast(device, dtype):
            value = loss()
        scaler.scale(value).backward()
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(trained, 1.0)
        scaler.step(optimizer)
        scaler.update()

    return step


def serve(name, device, variant):
    """For each line of input, train for one block and print its time and the peak memory."""
    step, module = prepare(name, device), torch.get_device_module(device)
    # A scaler overflows on purpose.
    torch.autograd.set_detect_anomaly(variant == "anomaly", check_nan=WORKLOADS[name][1] is not torch.float16)
    print("ready", flush=True)
    for _ in sys.stdin:
        began = time.perf_counter()
        for _ in range(BLOCK):
            step()
        module.synchronize()
        seconds = time.perf_counter() - began
        print(json.dumps([seconds, module.max_memory_allocated() if device == "cuda" else 1]), flush=True)


if __name__ == "__main__":
    serve(*sys.argv[1:])
