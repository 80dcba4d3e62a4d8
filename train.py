"""Model Garden's entry point: the same as `bar train`."""

import sys

from official_bar.cli.main import main

if __name__ == '__main__':
  sys.exit(main(['train', *sys.argv[1:]]))
