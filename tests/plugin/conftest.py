from cli.users import hidden_gpus  # noqa: F401
