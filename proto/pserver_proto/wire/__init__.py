"""The lane protocol as both ends speak it: frames, their messages, and waiting for them."""
