"""What a daemon reports: status, metrics and logs."""
