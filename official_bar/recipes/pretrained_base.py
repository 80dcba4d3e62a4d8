"""The small pretrained model from which `bar fit` starts where it suits.

`examples/train_base_model.py` trains it on clip art, as an RGBA model of 32 px.
"""

import logging
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from official_bar import data, weights
from official_bar.configs import fit as fit_config
from official_bar.configs import models
from official_bar.configs.parsing import schema
from official_bar.evaluation import pixel_similarity
from official_bar.inference import model as model_lib
from official_bar.utils import files
from official_bar.weights import (
  adapter_file,
  model_card,
  model_directory,
  resizing,
)

_log = logging.getLogger(__name__)

PATH = Path(weights.__file__).with_name('base_model')
SUBDIRECTORY = 'pretrained_base'  # Of a fit, for its resized copy.
# At other sizes, a fit from scratch has a finer or a coarser grid of tokens.
_IMAGE_SIZES = 28, 32
# The reconstruction error, over the distance between two of the images.
_MAX_RELATIVE_ERROR = 0.35


def select_config(
  budget: fit_config.FitBudget, probe: data.Source
) -> models.Model | None:
  """Returns the resized base's config, or None if random weights are better.

  Args:
    budget: The data and the compute.
    probe: Some of the training images.
  """
  if budget.image_size not in _IMAGE_SIZES:
    return None
  base = model_lib.load(PATH, xla=False)
  if fit_config.can_train_larger_model(budget, base.generator_config):
    return None
  batches = data.iterate_images(
    probe, base.image_size, len(probe), channels=base.channels
  )
  if (images := next(batches, None)) is None:
    return None  # Training reports the corrupt images.
  psnr = pixel_similarity.compute_psnr(images, base.decode(base.encode(images)))
  error = 255 * 10 ** (-psnr / 20)
  if error > _MAX_RELATIVE_ERROR * pixel_similarity.compute_spread(images):
    _log.info(
      'The pretrained base reconstructs these images poorly (%.1f dB), so the '
      'fit starts from random weights.',
      psnr,
    )
    return None
  return resizing.resize_config(base.config, budget.image_size, budget.channels)


def write_resized_copy(
  path: Path, tokenizer: models.Tokenizer, class_names: Sequence[str]
) -> None:
  """Writes the base for the images of `tokenizer`, as a model directory.

  Args:
    path: The directory to create.
    tokenizer: Has the image size and the channels.
    class_names: They replace the base's, and start as its null class.
  """
  base = model_directory.ModelDirectory(PATH)
  config = resizing.resize_config(
    base.config, tokenizer.image_size, tokenizer.channels
  )
  arrays = resizing.resize_weights(base, config)
  null_class = arrays['generator'][adapter_file.CLASS_TABLE][-1]
  arrays['generator'][adapter_file.CLASS_TABLE] = np.tile(
    null_class, [len(class_names) + 1, 1]
  )
  classes = {
    'class_names': list(class_names),
    'generator': {'num_classes': len(class_names)},
  }
  with files.write_atomically(path) as staged:
    for part, values in arrays.items():
      model_directory.write_weights(staged, part, values)
    model_directory.write_config(staged, schema.replace(config, classes))
    model_card.write_model_card(staged, base.provenance)
