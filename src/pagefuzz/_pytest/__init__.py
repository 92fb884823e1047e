"""The pytest plug-in. Only `plugin` and `flags` are loaded in a run that does not use it."""
