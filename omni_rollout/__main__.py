from omni_rollout.cli.main import main

main()
