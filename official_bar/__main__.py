"""`python -m official_bar` is `bar`."""

import sys

from official_bar.cli.main import main

sys.exit(main())
