"""Lets stock Nova ask Dunnage where a server should go."""
