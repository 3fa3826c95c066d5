from gradrace.cli.main import main

main()
