# Llama 3.1 8B as a 3:1 hybrid, trained out to 128K on 8 GPUs of 80 GB. Planned only: it has not been run.
# The weights are gated, so the shape is spelt out for planning. Without model.pretrained it starts from new weights:
#   deepspeed --num_gpus 8 train.py llama-8b-128k model.pretrained=meta-llama/Llama-3.1-8B data.path=...
# LLLF is a placeholder. Take model.pattern from `farspan layers`, or the model may lose its retrieval.
model:
  layers: 32
  dim: 4096
  heads: 32
  kv_heads: 8
  head_dim: 128
  mlp_dim: 14336
  vocab_size: 128256
  tie_embeddings: false
  rope: {theta: 500000, scaling: llama3, factor: 8, original_length: 8192}
  pattern: LLLF
  window: 8192
  sink_tokens: 4
train: {lr: 1.0e-5, precision: bf16, recompute: true, save_every: 100}
parallel: {zero: 3}
stages:
  - {data: {length: 32768}, train: {steps: 500, rows: 32}}
  - {data: {length: 131072}, train: {steps: 500, rows: 8}, parallel: {sp: 4}}
