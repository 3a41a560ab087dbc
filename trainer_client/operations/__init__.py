"""The client's calls as requests: initialisation, pushes, state, tables and files."""
