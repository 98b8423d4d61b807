"""The `ranklink` command. `main` lists the subcommands, and the module that runs each."""
