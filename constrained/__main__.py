import sys

from constrained.cli.main import main

sys.exit(main())
