"""`python -m ctloc_db` is the `ctloc` command."""

from ctloc_db.cli.main import main

raise SystemExit(main())
