# Mistral 7B v0.1's shape and schedule, from new weights: every layer is local. For 8 GPUs of 80 GB.
# Planned only: it has not been run. Give it text with data.path=...
model:
  layers: 32
  dim: 4096
  heads: 32
  kv_heads: 8
  head_dim: 128
  mlp_dim: 14336
  tie_embeddings: false
  pattern: L
  window: 4096
data: {vocab_size: 32000, length: 32768}
train: {steps: 20000, rows: 32, precision: bf16, recompute: true}
parallel: {zero: 2}
