"""Times whole processes that load BAR-B/4 and write one PNG.

The authors' side builds no encoder, which their own scripts would download and
load. The sides alternate, and the best time of each counts. Our disk caches are
filled first, and --first_run also times a process that finds them empty.
"""

import os
import tempfile
import time
from pathlib import Path

from benchmarks import harness, models


def main() -> None:
  parser = models.build_parser(__doc__)
  parser.add_argument('--model', default='bar_b_patch4')
  parser.add_argument('--repeats', type=int, default=2)
  parser.add_argument('--first_run', action='store_true')
  parser.add_argument('--export', type=Path, help='also time this export')
  args = parser.parse_args()
  upstream_files = models.ensure_upstream_weights(args, args.model)
  paths = {
    'default': models.ensure_converted_model(args, args.model),
    'int8': models.ensure_int8_export(args, args.model),
  }
  models.fill_caches(args, args.model)

  def time_authors(output: Path) -> harness.Timing:
    start_time = time.perf_counter()
    with models.start_upstream_worker(args, args.model) as worker:
      worker('add_tokenizer')
      for part, path in upstream_files.items():
        worker('load', part=part, path=path)
      worker('sample', labels=[0])
      peak = worker('decode', path=output).peak_gigabytes
    return harness.Timing(time.perf_counter() - start_time, peak, None)

  timings: dict[str, list[harness.Timing]] = {'authors': []}
  with tempfile.TemporaryDirectory() as directory:
    for _ in range(args.repeats):
      timings['authors'].append(time_authors(Path(directory, 'image.png')))
      for name, path in paths.items():
        timings.setdefault(name, []).append(models.sample_one_image(path))
    if args.first_run:
      os.environ['XDG_CACHE_HOME'] = directory
      for name, path in paths.items():
        timings[f'{name}, first run'] = [models.sample_one_image(path)]
  authors_seconds = min(timings['authors']).seconds
  harness.print_header('side', 's', 'ratio', 'peak, GB')
  for name, repeats in timings.items():
    seconds, peak, _ = min(repeats)
    harness.print_row(name, seconds, authors_seconds / seconds, peak)
  if args.export:
    seconds, peak, _ = min(
      models.sample_one_image(args.export) for _ in range(5)
    )
    harness.print_row(args.export.name, seconds, '', peak)


if __name__ == '__main__':
  main()
