"""Forward, backward and step together, on two hosts: pserver beside DistributedDataParallel."""
