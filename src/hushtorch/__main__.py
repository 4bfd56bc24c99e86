import sys

from hushtorch.cli.main import main

sys.exit(main())
