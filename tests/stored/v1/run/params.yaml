experiment: bar_demo
task:
  init_checkpoint: start
  train_data:
    input_path: tokens
    global_batch_size: 8
    num_examples: 1281167
    resize_shorter_edge: null
    random_crop: false
    random_flip: true
    num_workers: null
  validation_data:
    input_path: ''
  frozen: []
  remat: false
  seed: 42
  num_previews: 10
  scoring:
    extractor: ''
    num_images: 5000
    reference: ''
  model:
    width: 16
    num_layers: 1
    num_heads: 2
    grid_size: 4
    bits: 6
    patch_size: 1
    num_classes: null
    num_class_tokens: 1
    dropout: 0.1
    attention_dropout: 0.1
    head:
      width: 16
      num_layers: 1
  tokenizer: tokenizer
  label_dropout: 0.1
  randomness_anneal_start: 1
  randomness_anneal_end: 5
  sampling:
    guidance_scale: 3.0
    temperature: 1.5
    tokens_allocation: null
  preview_sampling:
    guidance_scale: 3.0
    temperature: 1.5
    tokens_allocation: null
trainer:
  optimizer_config:
    optimizer:
      type: vit_adamw
      vit_adamw:
        global_clipnorm: 1.0
        weight_decay_rate: 0.03
        decay_filter: true
        layer_decay: null
        layer_scales: null
        vars_substr: null
        layers_idx: null
        beta_1: 0.9
        beta_2: 0.96
        epsilon: 1.0e-08
        amsgrad: false
    learning_rate:
      type: cosine
      base_rate: 0.003
      end_rate: 1.0e-05
      scaling_rule: none
      warmup_steps: 1
      warmup_epochs: null
      cooldown_steps: null
      cooldown_epochs: null
      boundary_steps: null
      boundary_epochs: null
      step_factor: null
    ema:
      enabled: true
      decay: 0.999
  train_steps: 4
  early_stop_steps: 2
  per_device_batch_size: 64
  summary_interval: 2
  preview_interval: null
  validation_interval: 650
  validation_steps: -1
  checkpoint_interval: 50000
  checkpoint_minutes: 30.0
  max_to_keep: 3
  resume: true
  max_bad_steps: 10
  best_checkpoint_export_subdir: ''
  best_checkpoint_eval_metric: loss
  best_checkpoint_metric_comp: lower
  continuous_eval_timeout: 3600
  wandb_project: bar
  enable_wandb: false
runtime:
  distribution_strategy: mirrored
  num_gpus: null
  num_cpus: 1
  tpu: null
  worker_hosts: null
  task_index: null
  mixed_precision_dtype: float32
  enable_xla: false
  enable_tf32: true
