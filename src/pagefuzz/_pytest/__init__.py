"""The pytest plug-in. A run that does not use it loads `plugin` and what that imports."""
