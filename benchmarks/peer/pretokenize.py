"""Times the authors' pretokenization script. Runs in their environment.

Prints seconds. The encoder has random weights and is built beforehand; the
decoder, which the script uses once for a debugging image, is left out.
"""

import contextlib
import runpy
import sys
import time
from unittest import mock

import torch
import transformers


def main() -> None:
  repo, images, output = sys.argv[1:4]
  threads, batch_size, num_layers = map(int, sys.argv[4:])
  torch.set_num_threads(threads)
  # The script needs only its checkpoint loader, which random weights replace.
  sys.modules['utils.train_utils'] = loader = mock.Mock()
  script = runpy.run_path(f'{repo}/scripts/pretokenization.py')
  from modeling import tokenizer
  from omegaconf import OmegaConf

  config = f'{repo}/configs/tokenizer/bar_fsq_16bits.yaml'
  siglip = transformers.Siglip2VisionModel(
    transformers.Siglip2VisionConfig(
      hidden_size=1152,
      intermediate_size=4304,
      num_hidden_layers=num_layers,
      num_attention_heads=16,
    )
  )
  pretrained = mock.Mock(vision_model=getattr(siglip, 'vision_model', siglip))
  with (
    mock.patch('transformers.AutoModel.from_pretrained', lambda _: pretrained),
    mock.patch.object(
      tokenizer, 'SigLIP2Decoder', lambda _: mock.Mock(width=1024)
    ),
  ):
    model = tokenizer.BAR_FSQ(OmegaConf.load(config)).eval()
  model.decode_tokens = lambda _: torch.zeros(1, 3, 256, 256)
  loader.get_pretrained_tokenizer.return_value = model
  with torch.no_grad():
    model.encode(torch.zeros(batch_size, 3, 256, 256))

  args = script['get_args_parser']().parse_args(
    [
      *('--data_path', images, '--cached_path', output, '--device', 'cpu'),
      *('--vae_config_path', config, '--batch_size', str(batch_size)),
      *('--num_workers', str(threads), '--no_pin_mem'),
    ]
  )
  args.rank = args.gpu = 0  # It sets them only for distributed runs.
  start = time.perf_counter()
  with contextlib.redirect_stdout(sys.stderr):
    script['main'](args)
  sys.stdout.write(f'{time.perf_counter() - start}\n')


if __name__ == '__main__':
  main()
