from flagreg.cli import main

main()
