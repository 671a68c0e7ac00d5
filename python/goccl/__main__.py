from goccl._command import main

main()
