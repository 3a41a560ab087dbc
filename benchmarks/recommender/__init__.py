"""A recommender's whole step against DDP's, and the refresh of a copy that serves it."""
