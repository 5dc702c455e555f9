"""Dunnage's model and events. Encode and decode them with `dunnage_schemas.codec`.

It imports only msgspec, so that other programs can use it without the rest of Dunnage.
"""
