"""The transformers Trainer, with LoRA adapters and gradient checkpointing. The faults are inside the checkpoint."""

import os
import sys

import torch

os.environ["HF_HUB_OFFLINE"] = "1"
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"

from peft import LoraConfig, get_peft_model
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments


def gate(module, inputs, output):
    h = output.sigmoid()
    if mode == "loud" and trainer.state.global_step >= 55:
        h += 1  # guilty: loud
    if mode == "silent" and trainer.state.global_step >= 52:
        h.data.mul_(2)  # guilty: silent
    return output * h


mode = sys.argv[1]
torch.manual_seed(0)
base = LlamaForCausalLM(
    LlamaConfig(
        vocab_size=40, hidden_size=16, intermediate_size=32, num_hidden_layers=1, num_attention_heads=2, use_cache=False
    )
)
base.model.layers[0].mlp.register_forward_hook(gate)
model = get_peft_model(base, LoraConfig(task_type="CAUSAL_LM", r=2, lora_dropout=0.1, target_modules=["q_proj"]))
options = TrainingArguments(
    output_dir="output",
    use_cpu=True,
    max_steps=60,
    per_device_train_batch_size=2,
    learning_rate=0.01,
    gradient_checkpointing=True,
    gradient_checkpointing_kwargs={"use_reentrant": True},
    save_strategy="no",
    report_to="none",
    disable_tqdm=True,
    dataloader_pin_memory=False,
)
rows = [{"input_ids": ids, "labels": ids} for ids in torch.randint(3, 40, (120, 8))]
trainer = Trainer(model=model, args=options, train_dataset=rows)
trainer.train()
assert base.is_gradient_checkpointing
print(
    "RESULT", torch.cat([p.detach().flatten() for p in model.parameters() if p.requires_grad]).numpy().tobytes().hex()
)
