# SmolLM2-135M with 10 of its 30 layers full, then briefly distilled from its unconverted self.
# For your own text: data.path="{my-text/: 3, 'synthetic:facts': 1}"
model:
  pretrained: HuggingFaceTB/SmolLM2-135M
  # From `farspan layers` with --budget 10, this window and these sinks. Choose again if you change the model.
  pattern: LLLLFLFFFLLLLLFLLFFLLFLFLLLLFL
  window: 256
  sink_tokens: 4  # the model parks its attention on the first tokens, and breaks when they leave the window
data:
  path: {"stdlib:": 3, "synthetic:facts": 1}
  length: 2048
train:
  steps: 16
  lr: 3.0e-5
  warmup: 2
  weight_decay: 0
  distill: 1  # the target is the original's predictions, so the model does not drift towards this text
  precision: bf16
eval: {every: 0}
