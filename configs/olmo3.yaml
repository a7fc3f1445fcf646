# OLMo 3 7B from 64K to 128K. Its makers took it from 8K to 64K with a YaRN factor of 8, and this doubles that.
# For 8 GPUs of 80 GB. Planned only: it has not been run. Give it text with data.path=...
model:
  pretrained: allenai/Olmo-3-1025-7B
  # Only full layers meet longer distances, so only they are rescaled.
  rope: {full: {scaling: yarn, factor: 16}}
data: {length: 131072}
train: {steps: 1000, rows: 8, lr: 2.0e-5, precision: bf16, recompute: true, save_every: 100}
parallel: {sp: 4, zero: 3}
