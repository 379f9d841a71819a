from opgauge.cli import main

main()
