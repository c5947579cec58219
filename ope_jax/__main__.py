import sys

from ope_jax.cli.main import main

sys.exit(main())
