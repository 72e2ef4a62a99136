from raylance.cli.main import main

main()
