import sys

from rdmap2p.cli import main

sys.exit(main())
