import sys

# Not a relative import, as PaddleX's child process runs this file by its path.
from paddle_lr.cli.main import main

if __name__ == "__main__":
    sys.exit(main())
