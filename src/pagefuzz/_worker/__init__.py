"""Backend code runs in a child process. The parent times it, and never loads torch."""
