"""Serving lanes: what each frame means, and the transports that carry frames."""
