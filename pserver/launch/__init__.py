"""Starting daemons and trainers as child processes on this machine."""
