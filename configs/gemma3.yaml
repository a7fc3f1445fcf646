# Gemma 3 1B from 32K to 128K, as its makers extended the larger sizes. For one GPU of 80 GB.
# Planned only: it has not been run. The weights are gated, so run `hf auth login`. Give it text with data.path=...
model:
  pretrained: google/gemma-3-1b-pt
  # Only full layers meet longer distances, so only they are rescaled.
  rope: {full: {scaling: linear, factor: 8}}
  context_length: 131072  # as they state it: half of the scaled range
data: {length: 131072}
train: {steps: 1000, rows: 4, lr: 3.0e-5, precision: bf16, recompute: true, save_every: 100}
