"""Backend code runs in a child process. The parent holds the clock and never loads torch."""
