import sys

from distfft.cli.main import main

sys.exit(main())
