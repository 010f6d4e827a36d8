import sys

from calibrant.cli.main import main

sys.exit(main())
