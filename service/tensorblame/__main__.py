from tensorblame.cli.main import main

main()
