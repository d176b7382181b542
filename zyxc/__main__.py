"""`python -m zyxc`."""

from zyxc.cli import main

if __name__ == "__main__":
    main()
