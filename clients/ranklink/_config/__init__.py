"""The settings of `init`: arguments, environment variables, launchers and rank table files."""
