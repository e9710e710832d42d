import sys

from moepatch.cli import main

sys.exit(main())
