"""Scores with everything needed to repeat them: JSON, a table and a plot."""

import contextlib
import csv
import json
import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import tabulate

from official_bar.evaluation import extractors, scores
from official_bar.utils import files, outputs
from official_bar.utils.errors import BarError

FORMAT_VERSION = 1
SWEEP_PARAMETERS = ('guidance_scale', 'temperature')
_REPORT_KEYS = frozenset({'format_version', 'extractor', 'results'})

_log = logging.getLogger(__name__)


@contextlib.contextmanager
def lock_report(
  output: Path, is_sweep: bool, overwrite: bool, inputs: outputs.InputPaths
) -> Iterator[Path]:
  """Locks a report's files, and yields the path of its JSON.

  Args:
    output: A `.json` file or a directory.
    is_sweep: Whether the report has a table and a plot too.
    overwrite: Whether an earlier report may be replaced. No other file is.
    inputs: The paths that the job reads.
  """
  is_file = output.suffix.lower() == '.json'
  json_path = output if is_file else output / 'scores.json'
  with outputs.lock_output(
    json_path, is_directory=False, overwrite=overwrite, inputs=inputs
  ):
    protected_paths = [] if _is_report(json_path) else [json_path]
    if is_sweep and not _has_sweep_table(json_path):
      protected_paths += _get_sweep_paths(json_path)
    for path in filter(Path.exists, protected_paths):
      raise BarError(
        f'{path} already exists, and is not part of an earlier report. Choose '
        'another output.'
      )
    yield json_path


def _get_sweep_paths(json_path: Path) -> list[Path]:
  return [json_path.with_suffix('.csv'), json_path.with_suffix('.png')]


def _is_report(json_path: Path) -> bool:
  try:
    return json.loads(json_path.read_bytes()).keys() >= _REPORT_KEYS
  except (OSError, ValueError, AttributeError):
    return False


def _has_sweep_table(json_path: Path) -> bool:
  table_path, _ = _get_sweep_paths(json_path)
  try:
    with table_path.open(newline='', encoding='utf-8') as file:
      columns = next(csv.reader(file), [])
  except (OSError, ValueError, csv.Error):
    return False
  return tuple(columns[: len(SWEEP_PARAMETERS)]) == SWEEP_PARAMETERS


class Report:
  """The scores of one or more sets of samples against one reference."""

  def __init__(self, reference: scores.Features):
    self._reference = reference
    self._results: list[dict[str, Any]] = []
    self._warnings: list[str] = []

  def add_samples(self, samples: scores.Features, by_class: bool) -> None:
    """Scores `samples`, each class too if `by_class`, and logs new warnings."""
    for warning in scores.collect_warnings(samples, self._reference):
      if warning not in self._warnings:
        _log.warning('Warning: %s', warning)
        self._warnings.append(warning)
    result: dict[str, Any] = {
      'samples': samples.to_summary(),
      'scores': scores.compare(samples, self._reference),
    }
    if by_class:
      result['by_class'] = scores.compare_by_class(samples, self._reference)
    self._results.append(result)

  def to_dict(self) -> dict[str, Any]:
    return {
      'format_version': FORMAT_VERSION,
      'extractor': extractors.get_identity(self._reference.extractor),
      'reference': self._reference.to_summary(),
      'results': self._results,
      'warnings': self._warnings,
    }

  def write_files(self, json_path: Path, is_sweep: bool) -> None:
    """Writes `json_path` and, if `is_sweep`, a CSV table and a plot."""
    table_path, plot_path = _get_sweep_paths(json_path)
    with files.write_atomically(json_path) as staged:
      staged.write_text(json.dumps(self.to_dict(), indent=2) + '\n', 'utf-8')
    if is_sweep:
      rows = _build_rows(self._results)
      with (
        files.write_atomically(table_path) as staged,
        staged.open('w', newline='') as file,
      ):
        writer = csv.DictWriter(file, rows[0])
        writer.writeheader()
        writer.writerows(rows)
      with files.write_atomically(plot_path) as staged:
        self._plot_sweep(staged)
    elif _has_sweep_table(json_path):  # They belong to the replaced report.
      plot_path.unlink(missing_ok=True)
      table_path.unlink()

  def _plot_sweep(self, path: Path) -> None:
    """Plots each score against the parameter that has more values."""
    from matplotlib import figure  # Only a sweep pays for its slow import.

    rows, names = _build_rows(self._results), self._results[0]['scores']
    values = {x: sorted({row[x] for row in rows}) for x in SWEEP_PARAMETERS}
    x_key, line_key = sorted(values, key=lambda key: -len(values[key]))
    rows.sort(key=lambda row: row[x_key])
    plot = figure.Figure((3.4 * len(names), 3.2), layout='constrained')
    panels = plot.subplots(1, len(names), squeeze=False)[0]
    for panel, name in zip(panels, names, strict=True):
      for value in values[line_key]:
        line = [(r[x_key], r[name]) for r in rows if r[line_key] == value]
        panel.plot(*zip(*line, strict=True), marker='o', label=f'{value:g}')
      panel.set(xlabel=x_key, title=name)
    plot.legend(handles=panel.lines, title=line_key, loc='outside right upper')
    plot.savefig(path)


def _build_rows(results: list[dict[str, Any]]) -> list[dict[str, float]]:
  rows = []
  for result in results:
    sampling = result['samples'].get('sampling', {})
    point = {key: sampling[key] for key in SWEEP_PARAMETERS if key in sampling}
    rows.append(point | result['scores'])
  return rows


def format_tables(report: dict[str, Any]) -> str:
  """Returns Markdown: a row for each result in `report`, and each class."""
  tables: list[list[dict[str, Any]]] = [_build_rows(report['results'])]
  for result in report['results']:
    by_class = result.get('by_class', {})
    tables.append([{'class': name} | row for name, row in by_class.items()])
  return '\n\n'.join(
    tabulate.tabulate(rows, 'keys', 'github', floatfmt='.5g')
    for rows in tables
    if rows
  )
