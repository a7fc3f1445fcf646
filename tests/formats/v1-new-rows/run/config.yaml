# Written by farspan: this run's settings, with every key spelt out.
stages:
- run:
    dir: run
    seed: 0
    time_limit: null
  model:
    pretrained: null
    layers: 1
    dim: 4
    heads: 1
    kv_heads: 1
    head_dim: 4
    mlp_dim: 4
    vocab_size: 258
    tie_embeddings: true
    qk_norm: false
    qkv_bias: false
    norm_eps: 1.0e-05
    init_std: 0.02
    pattern: F
    window: 512
    sink_tokens: 0
    learned_sinks: false
    kernel: auto
    rope:
      theta: 10000.0
      scaling: none
      factor: 1.0
      original_length: null
      beta_fast: 32.0
      beta_slow: 1.0
      attention_factor: null
      low_freq_factor: 1.0
      high_freq_factor: 4.0
      local: {}
      full: {}
    positions:
      local: rope
      full: rope
      scale_length: null
  data:
    path: plain.jsonl
    column: text
    encoding: utf-8
    tokenizer: tokenizer
    vocab_size: 8192
    length: 32
    validation: 0.25
    cache: null
  train:
    steps: 1
    rows: 3
    micro_rows: null
    lr: 0.03
    schedule: cosine
    warmup: 0.05
    decay: 0.2
    final_lr: 0.1
    beta1: 0.9
    beta2: 0.95
    weight_decay: 0.1
    clip: 1.0
    precision: auto
    recompute: false
    compile: null
    chunk: null
    distill: 0.0
    save_every: 500
    keep: 1
    max_skipped: 5
  parallel:
    sp: 1
    zero: 1
    offload: false
  eval:
    every: 0
    rows: 8
    tasks: []
    lengths: []
    samples: 2
  wandb:
    mode: disabled
    project: farspan
    entity: null
    name: null
- run:
    dir: run
    seed: 0
    time_limit: null
  model:
    pretrained: null
    layers: 1
    dim: 4
    heads: 1
    kv_heads: 1
    head_dim: 4
    mlp_dim: 4
    vocab_size: 258
    tie_embeddings: true
    qk_norm: false
    qkv_bias: false
    norm_eps: 1.0e-05
    init_std: 0.02
    pattern: F
    window: 512
    sink_tokens: 0
    learned_sinks: false
    kernel: auto
    rope:
      theta: 10000.0
      scaling: none
      factor: 1.0
      original_length: null
      beta_fast: 32.0
      beta_slow: 1.0
      attention_factor: null
      low_freq_factor: 1.0
      high_freq_factor: 4.0
      local: {}
      full: {}
    positions:
      local: rope
      full: rope
      scale_length: null
  data:
    path:
      long.jsonl: 1
      copies.jsonl: 1
      plain.jsonl: 1
    column: text
    encoding: utf-8
    tokenizer: tokenizer
    vocab_size: 8192
    length: 32
    validation: 0.25
    cache: null
  train:
    steps: 9
    rows: 3
    micro_rows: null
    lr: 0.03
    schedule: cosine
    warmup: 0.05
    decay: 0.2
    final_lr: 0.1
    beta1: 0.9
    beta2: 0.95
    weight_decay: 0.1
    clip: 1.0
    precision: auto
    recompute: false
    compile: null
    chunk: null
    distill: 0.0
    save_every: 500
    keep: 1
    max_skipped: 5
  parallel:
    sp: 1
    zero: 1
    offload: false
  eval:
    every: 0
    rows: 8
    tasks: []
    lengths: []
    samples: 2
  wandb:
    mode: disabled
    project: farspan
    entity: null
    name: null
