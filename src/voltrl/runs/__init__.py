"""From settings to a finished run: the resolver, the run folder, callbacks and reports."""
