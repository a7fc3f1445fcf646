run: {dir: run}
model: {layers: 2, dim: 8, heads: 2, kv_heads: 1, head_dim: 4, mlp_dim: 8, pattern: LF, window: 6, qk_norm: true}
data: {path: text, vocab_size: 270, length: 32}
train: {rows: 2, lr: 3e-2, keep: 1}
eval: {every: 0}
wandb: {mode: disabled}
stages:
  - train: {steps: 1}
  - {data: {path: {text: 3, "synthetic:copy": 1}}, train: {steps: 7}}
