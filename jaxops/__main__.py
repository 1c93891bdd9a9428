"""`python -m jaxops` checks this installation."""

import sys

from jaxops._src.diagnosis import main

if __name__ == "__main__":
    sys.exit(main())
