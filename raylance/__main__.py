from raylance.cli import main

main()
