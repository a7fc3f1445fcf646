# A pretrained model, such as one from `farspan convert`, taken to four times its length on short rows.
#   farspan train extend model.pretrained=my-hybrid "data.path={my-text/: 3, 'synthetic:lookup': 2}"
# For a model with no chat template, write synthetic:facts in place of synthetic:lookup.
model:
  pretrained: HuggingFaceTB/SmolLM2-135M-Instruct
  # Only full layers meet more keys than before, so only they get YaRN's sharper attention.
  rope: {scaling: yarn, factor: 4, local: {attention_factor: 1}}
data:
  path: {"stdlib:": 3, "synthetic:lookup": 2}
  length: 1536
  skip_positions: true
  stand_ins: 0.25
train:
  steps: 560
  lora: {rank: 16}
  lr: 5.0e-4
  warmup: 0.03
  final_lr: 0
  weight_decay: 0
eval: {every: 0}
