from bayesspec.cli import main

main()
