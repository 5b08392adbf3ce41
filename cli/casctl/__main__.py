from casctl.app import main

main()
