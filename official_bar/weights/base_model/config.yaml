format_version: 2
runtime: tensorflow
class_names:
- animals, gray
- animals, opaque
- animals, transparent
- computer, gray
- computer, opaque
- computer, transparent
- food, gray
- food, opaque
- food, transparent
- geography, gray
- geography, opaque
- geography, transparent
- office, gray
- office, opaque
- office, transparent
- people, gray
- people, opaque
- people, transparent
- recreation, gray
- recreation, opaque
- recreation, transparent
- shapes, gray
- shapes, opaque
- shapes, transparent
- signs_and_symbols, gray
- signs_and_symbols, opaque
- signs_and_symbols, transparent
- special, gray
- special, opaque
- special, transparent
- tools, gray
- tools, opaque
- tools, transparent
- transportation, gray
- transportation, opaque
- transportation, transparent
- unsorted, gray
- unsorted, opaque
- unsorted, transparent
generator:
  width: 80
  num_layers: 3
  num_heads: 2
  grid_size: 8
  bits: 32
  patch_size: 1
  num_classes: 39
  num_class_tokens: 1
  dropout: 0.0
  attention_dropout: 0.0
  head:
    width: 80
    num_layers: 2
  text_encoder: ''
  text_width: 0
  style_width: 0
  augmentation_width: 3
  generator_class: ''
  block_class: ''
  head_class: ''
tokenizer:
  image_size: 32
  channels: 4
  patch_size: 4
  overlap: 1
  bits: 32
  position_grid: 8
  encoder:
    width: 64
    num_layers: 1
    num_heads: 2
    mlp_width: 192
    activation: gelu_tanh
    epsilon: 1.0e-06
    layer_scale: false
  decoder:
    width: 64
    num_layers: 2
    num_heads: 2
    mlp_width: 192
    activation: gelu
    epsilon: 1.0e-05
    layer_scale: false
  align_layer: null
  align_width: 2048
  encoder_class: ''
  decoder_class: ''
sampling:
  guidance_scale: 5.0
  temperature: 2.3
  tokens_allocation:
  - 2
  - 2
  - 2
  - 2
  - 3
  - 3
  - 3
  - 3
  - 3
  - 3
  - 3
  - 3
distilled_guidance_scale: null
