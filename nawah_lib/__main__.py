"""`python -m nawah_lib` is `nawah`, for launchers that want a module, such as torchrun."""

from nawah_lib.cli import main

raise SystemExit(main())
