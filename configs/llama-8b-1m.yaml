# Llama 3.1 8B as a 3:1 hybrid on rows of 1M tokens, with LoRA, on one GPU of 80 GB with 256 GB of host memory.
# Planned only: it has not been run. The weights are gated, so run `hf auth login`. Give it text with data.path=...
model:
  pretrained: meta-llama/Llama-3.1-8B
  pattern: LLLF  # an even spread; `farspan layers --budget 8` finds the layers that this model retrieves with
  window: 4096
  rope: {factor: 128}  # its own scaling, carried from 8,192 tokens to the whole row
data: {length: 1048576}
train: {steps: 100, lr: 1.0e-4, precision: bf16, lora: {rank: 32}, recompute: true, chunk: 32768, save_every: 5}
parallel: {offload_keys: host}
eval: {every: 25, rows: 1}
