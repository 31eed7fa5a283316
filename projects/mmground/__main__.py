"""`python -m mmground`."""

from mmground.cli import main

raise SystemExit(main())
