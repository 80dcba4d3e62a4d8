format_version: 2
runtime: litert
class_names:
- cat
- dog
- fox
generator:
  width: 8
  num_layers: 1
  num_heads: 2
  grid_size: 4
  bits: 6
  patch_size: 1
  num_classes: 3
  num_class_tokens: 1
  dropout: 0.0
  attention_dropout: 0.0
  head:
    width: 8
    num_layers: 1
  quantization:
    prec: 8
  text_encoder: Xenova/all-MiniLM-L6-v2@751bff37182d3f1213fa05d7196b954e230abad9
  text_width: 384
  augmentation_width: 3
  generator_class: ''
  block_class: ''
  head_class: ''
tokenizer:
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
  quantization:
    prec: 8
  encoder_class: ''
  decoder_class: ''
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
distilled_guidance_scale: null
