from spin_dspy.cli.main import main

raise SystemExit(main())
