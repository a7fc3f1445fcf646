run: {dir: run}
model: {layers: 1, dim: 4, heads: 1, kv_heads: 1, head_dim: 4, mlp_dim: 4, pattern: F}
data: {tokenizer: tokenizer, length: 32, validation: 0.25}
train: {rows: 3, lr: 3e-2, keep: 1}
eval: {every: 0}
wandb: {mode: disabled}
stages:
  - {data: {path: plain.jsonl}, train: {steps: 1}}
  - {data: {path: {long.jsonl: 1, copies.jsonl: 1, plain.jsonl: 1}}, train: {steps: 9}}
