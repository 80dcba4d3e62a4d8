format_version: 1
runtime: litert
class_names:
- cat
- dog
- sea lion
generator:
  width: 16
  num_layers: 1
  num_heads: 2
  grid_size: 4
  bits: 6
  patch_size: 1
  num_classes: 3
  num_class_tokens: 1
  dropout: 0.1
  attention_dropout: 0.1
  head:
    width: 16
    num_layers: 1
  quantization:
    prec: 8
tokenizer:
  image_size: 16
  patch_size: 4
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
  quantization:
    prec: 8
sampling:
  guidance_scale: 3.0
  temperature: 1.5
  tokens_allocation: null
