format_version: 2
runtime: tensorflow
class_names:
- cat
- dog
- sea lion
generator:
  width: 16
  num_layers: 2
  num_heads: 2
  grid_size: 4
  bits: 6
  patch_size: 1
  num_classes: 3
  num_class_tokens: 2
  dropout: 0.0
  attention_dropout: 0.0
  head:
    width: 16
    num_layers: 1
  text_encoder: ''
  text_width: 0
  style_width: 3
  augmentation_width: 3
  generator_class: ''
  block_class: ''
  head_class: ''
tokenizer:
  image_size: 16
  channels: 3
  patch_size: 4
  overlap: null
  bits: 6
  position_grid: 4
  encoder:
    width: 16
    num_layers: 1
    num_heads: 2
    mlp_width: 24
    activation: gelu
    epsilon: 1.0e-05
    layer_scale: false
  decoder:
    width: 16
    num_layers: 1
    num_heads: 2
    mlp_width: 24
    activation: gelu
    epsilon: 1.0e-05
    layer_scale: false
  align_layer: null
  align_width: 2048
  encoder_class: ''
  decoder_class: ''
sampling:
  guidance_scale: 3.0
  temperature: 2.0
  tokens_allocation: null
distilled_guidance_scale: null
