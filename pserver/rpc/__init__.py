"""Serving gRPC: who may call, and what each RPC does."""
