experiment: bar_fsq_fit
task:
  init_checkpoint: ''
  train_data:
    input_path: images
    global_batch_size: 4
    num_examples: 1281167
    resize_shorter_edge: null
    random_crop: false
    random_flip: false
    random_shift: null
    balance: 4
    captions: false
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
    image_size: 16
    channels: 4
    patch_size: 4
    overlap: 1
    bits: 6
    position_grid: 8
    encoder:
      width: 8
      num_layers: 1
      num_heads: 2
      mlp_width: 8
      activation: gelu_tanh
      epsilon: 1.0e-06
      layer_scale: false
    decoder:
      width: 8
      num_layers: 1
      num_heads: 2
      mlp_width: 8
      activation: gelu
      epsilon: 1.0e-05
      layer_scale: false
    align_layer: null
    align_width: 2048
    encoder_class: ''
    decoder_class: ''
  model_from_checkpoint: false
  losses:
    l1: 1.0
    l2: 1.0
    texture: 2.0
    clipped: true
    perceptual: 0.0
    lpips_share: 1.0
    convnext_share: 0.0
    gram: 0.0
    alignment: 0.0
    adversarial: 0.0
    image_size: 224
  pretrained:
    siglip: ''
    vgg: timm/vgg16.tv_in1k
    convnext: timm/convnext_small.fb_in1k
    dino: timm/vit_small_patch8_224.dino
  discriminator:
    start: 100000
    learning_rate: null
    factor: 1.0
    norm_type: bn
    group_size: 8
  encoder_lr_mult: 1.0
trainer:
  optimizer_config:
    optimizer:
      type: muon
      muon:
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
        momentum: 0.95
        newton_schulz_steps: 4
        adamw_substr:
        - logits/
        - ratio_embedding/
        - to_latents/
        - from_codes/
        - to_patches/
    learning_rate:
      type: linear
      base_rate: 0.015625
      end_rate: 0.015625
      scaling_rule: none
      warmup_steps: 0
      warmup_epochs: null
      cooldown_steps: 2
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
  summary_interval: 100
  preview_interval: null
  validation_interval: null
  validation_steps: -1
  checkpoint_interval: 50000
  checkpoint_minutes: 1.0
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
