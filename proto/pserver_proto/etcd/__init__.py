"""A job's keys in etcd, and the client that reads and writes them."""
