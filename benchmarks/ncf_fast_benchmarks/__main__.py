from .cli import main

if __name__ == "__main__":  # child processes import this module too
    raise SystemExit(main())
