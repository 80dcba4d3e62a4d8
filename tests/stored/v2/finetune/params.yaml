experiment: bar_finetune
task:
  init_checkpoint: base
  train_data:
    input_path: /home/user/project/finetune/tokens
    global_batch_size: 4
    num_examples: 1281167
    resize_shorter_edge: null
    random_crop: false
    random_flip: true
    random_shift: null
    balance: null
    captions: true
    num_workers: null
  validation_data:
    input_path: ''
    global_batch_size: null
  frozen: []
  remat: null
  seed: 42
  num_previews: 10
  scoring:
    extractor: ''
    num_images: 5000
    reference: ''
  model:
    width: 8
    num_layers: 1
    num_heads: 2
    grid_size: 4
    bits: 6
    patch_size: 1
    num_classes: null
    num_class_tokens: 1
    dropout: 0.0
    attention_dropout: 0.0
    head:
      width: 8
      num_layers: 1
    text_encoder: ''
    text_width: 0
    augmentation_width: 3
    generator_class: ''
    block_class: ''
    head_class: ''
  tokenizer: base
  rank: 2
  replay: 0.5
  match_classes: auto
  label_dropout: 0.1
  text_dropout: 0.1
  class_dropout: 0.5
  text_noise: 0.5
  augmentation_labels: true
  even_masks: false
  random_order_fraction: 1.0
  randomness_anneal_start: 2
  randomness_anneal_end: 3
  sampling:
    guidance_scale: 5.0
    temperature: 2.3
    tokens_allocation:
    - 1
    - 1
    - 1
    - 1
    - 1
    - 1
  preview_sampling:
    guidance_scale: 5.0
    temperature: 2.3
    tokens_allocation:
    - 1
    - 1
    - 1
    - 1
    - 1
    - 1
  distilled_guidance_scale: null
trainer:
  optimizer_config:
    optimizer:
      type: vit_adamw
      vit_adamw:
        global_clipnorm: 1.0
        weight_decay_rate: 0.03
        decay_filter: true
        layer_decay: 0.5
        layer_scales: null
        vars_substr: null
        layers_idx: null
        beta_1: 0.9
        beta_2: 0.96
        epsilon: 1.0e-08
        amsgrad: false
    learning_rate:
      type: cosine
      base_rate: 0.005
      end_rate: 0.0
      scaling_rule: none
      warmup_steps: 0
      warmup_epochs: null
      cooldown_steps: null
      cooldown_epochs: null
      boundary_steps: null
      boundary_epochs: null
      step_factor: null
    ema:
      enabled: false
      decay: 0.999
  train_steps: 4
  early_stop_steps: null
  per_device_batch_size: null
  summary_interval: 1
  preview_interval: null
  validation_interval: 4
  validation_steps: -1
  checkpoint_interval: 50000
  checkpoint_minutes: 30.0
  max_to_keep: 2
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
  attention_kernel: matmul
