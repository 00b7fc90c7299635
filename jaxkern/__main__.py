"""`python -m jaxkern`."""

from jaxkern.cli.app import main

if __name__ == "__main__":
    raise SystemExit(main())
