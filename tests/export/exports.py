"""A model with every feature that an export must keep, and calls for it."""

import importlib.metadata
import re
import subprocess
import sys

import numpy as np

from official_bar.cli.main import main
from official_bar.configs import models
from official_bar.weights import model_directory, variable_io
from tests import fixtures

LABELS = [2, 0, 2, 1, 0]
_rng = np.random.default_rng(0)
PROMPTS, NEGATIVE_PROMPTS = _rng.normal(size=(2, 5, 4)).astype(np.float32)
PROMPTS[2] = PROMPTS[0]  # These two rows share their prefix.
IMAGE = _rng.integers(256, size=(24, 24, 4), dtype=np.uint8)
MASK = np.pad(np.ones((9, 6), bool), [(2, 13), (7, 11)])


def write_source_model(path, style_width=3):
  """Writes an RGBA model with all conditioning, and two KV cache lengths."""
  networks = {
    'generator': fixtures.make_tiny_generator(
      grid_size=6,
      text_encoder='test',
      text_width=4,
      style_width=style_width,
      augmentation_width=2,
    ),
    'tokenizer': fixtures.make_tiny_tokenizer(
      image_size=24, channels=4, overlap=1, deblocking=0.2
    ),
  }
  for part, network in networks.items():
    arrays = variable_io.get_variable_arrays(network)
    model_directory.write_weights(path, part, arrays)
  configs = {part: network.config for part, network in networks.items()}
  model_directory.write_config(
    path, models.Model(class_names=fixtures.CLASS_NAMES, **configs)
  )
  return path


def run_export(model_path, output, *arguments):
  return main(
    ['export', f'--model={model_path}', f'--output={output}', *arguments]
  )


def sample_with_every_option(model):
  """Returns the bits of one call that combines all the sampling options."""
  known_bits = np.random.default_rng(1).integers(3, size=(5, 36, 6))
  known_bits[:, :18] %= 2  # Some tokens are known in a whole batch.
  prompts = PROMPTS.copy()
  known_bits[1], prompts[1] = 2, 0  # So this image has a style.
  return model.sample_bits(
    [{2: 1, 0: 3}, 0, {2: 1, 0: 3}, None, 1],
    seed=2**40,
    prompts=prompts,
    negative_prompts=NEGATIVE_PROMPTS,
    guidance_scale=[3, 2, 3, 5, 1.5],
    temperature=[2, 0, 1, 1, 3],
    tokens_allocation=[1, 1, 2, 1, 1],
    order=np.int32([np.roll(np.arange(36), i % 2) for i in range(5)]),
    given=known_bits,
    guidance_schedule=lambda scales, progress: scales * np.cos(progress),
    batch_size=3,
  )


def _list_dependencies(name):
  names = {name}
  for requirement in importlib.metadata.requires(name) or ():
    if ';' not in requirement:
      names |= _list_dependencies(re.match(r'[\w.-]+', requirement)[0])
  return names


def run_carried_script(export_path, runtime_package, tmp_path, *arguments):
  """Runs `sample.py` with only the runtime, NumPy and Pillow importable."""
  site = tmp_path / 'site'
  site.mkdir()
  for name in _list_dependencies(runtime_package) | {'numpy', 'pillow'}:
    distribution = importlib.metadata.distribution(name)
    for entry in {file.parts[0] for file in distribution.files} - {'..'}:
      if not (site / entry).exists():
        (site / entry).symlink_to(distribution.locate_file(entry))
  subprocess.run(
    [sys.executable, '-S', '-B', export_path / 'sample.py', *arguments],
    env={'PYTHONPATH': str(site)},
    cwd=tmp_path,
    check=True,
  )


def run_without_tensorflow(*commands):
  """Runs `bar` commands in a process in which TensorFlow cannot be imported."""
  script = f"""
import sys
sys.modules['tensorflow'] = None
from official_bar.cli.main import main
sys.exit(any(map(main, {commands!r})))
"""
  return subprocess.run(
    [sys.executable, '-c', script], capture_output=True, text=True
  )
