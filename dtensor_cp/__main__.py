"""``python -m dtensor_cp`` is ``dtensor-cp``."""

import sys

from dtensor_cp._cli.main import main

if __name__ == "__main__":
    sys.exit(main())
