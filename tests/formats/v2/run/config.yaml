# Written by farspan: this run's settings, with every key spelt out.
stages:
- run:
    seed: 0
    time_limit: 0.0
  model:
    pretrained: null
    family: null
    context_length: null
    layers: 2
    dim: 8
    heads: 2
    kv_heads: 1
    head_dim: 4
    mlp_dim: 8
    activation: swiglu
    vocab_size: 270
    tie_embeddings: true
    norms: pre
    qk_norm: true
    qk_norm_over: head
    qkv_bias: false
    out_bias: false
    embedding_scale: 1.0
    attention_scale: null
    residual_scale: 1.0
    logit_scale: 1.0
    norm_eps: 1.0e-05
    init_std: 0.02
    pattern: LF
    window: 6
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
      pattern: null
  data:
    path: text
    column: text
    encoding: utf-8
    tokenizer: null
    chat_template: null
    unfit: refuse
    vocab_size: 270
    length: 32
    validation: 0.01
    validation_path: null
    validation_from: null
    cache: null
  train:
    steps: 1
    epochs: null
    rows: 2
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
    lora:
      rank: 0
      alpha: null
    compile: null
    chunk: null
    distill: 0.0
    save_every: 500
    keep: 1
    max_skipped: 5
    earlier: []
  parallel:
    sp: 1
    zero: 1
    offload: false
    offload_keys: null
  eval:
    every: 0
    rows: 8
    tasks: []
    lengths: []
    samples: 2
  wandb:
    mode: disabled
    project: null
    entity: null
    name: null
- run:
    seed: 0
    time_limit: 0.0
  model:
    pretrained: null
    family: null
    context_length: null
    layers: 2
    dim: 8
    heads: 2
    kv_heads: 1
    head_dim: 4
    mlp_dim: 8
    activation: swiglu
    vocab_size: 270
    tie_embeddings: true
    norms: pre
    qk_norm: true
    qk_norm_over: head
    qkv_bias: false
    out_bias: false
    embedding_scale: 1.0
    attention_scale: null
    residual_scale: 1.0
    logit_scale: 1.0
    norm_eps: 1.0e-05
    init_std: 0.02
    pattern: LF
    window: 6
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
      pattern: null
  data:
    path:
      text: 3
      'synthetic:copy': 1
    column: text
    encoding: utf-8
    tokenizer: null
    chat_template: null
    unfit: refuse
    vocab_size: 270
    length: 32
    validation: 0.01
    validation_path: null
    validation_from: null
    cache: null
  train:
    steps: 7
    epochs: null
    rows: 2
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
    lora:
      rank: 0
      alpha: null
    compile: null
    chunk: null
    distill: 0.0
    save_every: 500
    keep: 1
    max_skipped: 5
    earlier:
    - until: 1
      lr: 0.01
      weights:
      - 1
      - 1
  parallel:
    sp: 1
    zero: 1
    offload: false
    offload_keys: null
  eval:
    every: 0
    rows: 8
    tasks: []
    lengths: []
    samples: 2
  wandb:
    mode: disabled
    project: null
    entity: null
    name: null
