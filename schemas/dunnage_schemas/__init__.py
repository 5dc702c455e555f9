"""Dunnage's model and events. Encode and decode them with `dunnage_schemas.codec`."""
