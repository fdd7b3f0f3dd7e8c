from gpucoord.cli.main import main

raise SystemExit(main())
