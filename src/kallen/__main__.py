from kallen.cli.main import main

raise SystemExit(main())
