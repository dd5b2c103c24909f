from lexmaze.cli import main

main()
