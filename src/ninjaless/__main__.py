from ninjaless.cli import main

main()
