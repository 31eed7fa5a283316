"""`python -m mmground`."""

from mmground.toolkit.cli import main

raise SystemExit(main())
