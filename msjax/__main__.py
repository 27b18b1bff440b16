from msjax.cli import main

main()
