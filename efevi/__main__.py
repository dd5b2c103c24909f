from efevi.cli import main

main()
