"""Times a SavedModel, run by TensorFlow alone, beside the library."""

import sys

from benchmarks import harness, models


def main() -> None:
  parser = models.build_parser(__doc__)
  parser.add_argument('--model', default='bar_b')
  parser.add_argument('--repeats', type=int, default=2)
  args = parser.parse_args()
  source, export = (
    models.ensure_converted_model(args, args.model),
    models.ensure_saved_model(args, args.model),
  )
  with (
    models.start_package_worker(args, source, xla=True) as library,
    harness.Worker(sys.executable, 'saved_model', path=export / '1') as served,
  ):
    _, *repeats = (
      [
        worker('sample_images', labels=[0]).seconds
        for worker in (library, served)
      ]
      for _ in range(1 + args.repeats)
    )
  library_seconds, export_seconds = map(min, zip(*repeats, strict=True))
  harness.print_header('library, s', 'SavedModel, s', 'ratio')
  harness.print_row(
    library_seconds, export_seconds, export_seconds / library_seconds
  )


if __name__ == '__main__':
  main()
