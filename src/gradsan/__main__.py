"""`python -m gradsan`."""

from gradsan.cli import main

if __name__ == "__main__":
    main()
