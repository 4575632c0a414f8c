from cachefs.cli.main import main

main()
