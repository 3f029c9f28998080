"""Running a job, and what it has written so far."""
