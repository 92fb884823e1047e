"""Works out what a kernel did from its wrong answer."""
