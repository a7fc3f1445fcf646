# The demo: a 3:1 hybrid on the source of Python's standard library. No download, and a minute or two on 2 cores.
model: {layers: 4, dim: 128, heads: 4, kv_heads: 2, head_dim: 32, mlp_dim: 384, pattern: LLLF, window: 128, init_std: 0.05}
data: {path: "stdlib:", vocab_size: 4096, length: 1024}
train: {steps: 400, rows: 2, lr: 2.0e-3, schedule: wsd, decay: 0.4, save_every: 200}
eval: {every: 200}
