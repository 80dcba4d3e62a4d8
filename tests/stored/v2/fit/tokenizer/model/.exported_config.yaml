format_version: 2
runtime: tensorflow
class_names: []
generator: null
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
  encoder_class: ''
  decoder_class: ''
sampling:
  guidance_scale: 3.0
  temperature: 2.0
  tokens_allocation: null
distilled_guidance_scale: null
