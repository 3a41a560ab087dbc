"""Reaching a daemon: addresses, credentials, gRPC channels and retries."""
