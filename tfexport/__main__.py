from tfexport.cli import main

main()
