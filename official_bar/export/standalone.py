"""Writes the files that the LiteRT and StableHLO exports have in common."""

import json
import shutil
from pathlib import Path
from typing import Any

from official_bar.configs import models
from official_bar.inference.runtimes import base
from official_bar.sampling.standalone import sampler
from official_bar.weights import model_card, model_directory, provenance

_RUNNER_FILENAMES = {'litert': 'litert_runner.py', 'stablehlo': 'jax_runner.py'}


def write_common_files(
  source: model_directory.ModelDirectory,
  output_directory: Path,
  config: models.Model,
  description: str,
  runner_metadata: dict[str, Any],
) -> None:
  """Writes the script, `export.json`, the config and the model card.

  Args:
    source: The model that was exported.
    output_directory: The export.
    config: The export's config.
    description: Its format and dtype, for the model card.
    runner_metadata: The keys of `export.json` that only its runner reads.
  """
  script = Path(sampler.__file__)
  runner = script.with_name(_RUNNER_FILENAMES[config.runtime])
  shutil.copyfile(script, output_directory / 'sample.py')
  shutil.copyfile(runner, output_directory / 'runner.py')
  generator, sampling = source.generator_config, config.sampling
  metadata = base.build_metadata(generator, sampling) | {
    'guidance_scale': sampling.guidance_scale,
    'temperature': sampling.temperature,
    'tokens_allocation': sampling.get_allocation(generator.token_bits),
    'text_encoder': generator.text_encoder,
    'class_names': list(config.class_names),
  }
  (output_directory / base.METADATA_FILENAME).write_text(
    json.dumps(metadata | runner_metadata, indent=2), 'ascii'
  )
  model_directory.write_config(output_directory, config)
  if (grid := source.path / model_card.GRID_FILENAME).exists():
    shutil.copyfile(grid, output_directory / model_card.GRID_FILENAME)
  record = provenance.Record(action='export', detail=description)
  model_card.write_model_card(
    output_directory,
    source.provenance + provenance.Provenance(records=[record]),
  )
