# Llama 3.1 8B as a 3:1 hybrid, trained out to 128K on 8 GPUs of 80 GB. Planned only: it has not been run.
# The weights are gated, so run `hf auth login`. Give it text with data.path=...
# LLLF is a placeholder. Take model.pattern from `farspan layers`, or the model may lose its retrieval.
model:
  pretrained: meta-llama/Llama-3.1-8B
  pattern: LLLF
  window: 8192
  sink_tokens: 4
train: {lr: 1.0e-5, precision: bf16, recompute: true, save_every: 100}
parallel: {zero: 3}
stages:
  - {data: {length: 32768}, train: {steps: 500, rows: 32}}
  - {data: {length: 131072}, train: {steps: 500, rows: 8}, parallel: {sp: 4}}
