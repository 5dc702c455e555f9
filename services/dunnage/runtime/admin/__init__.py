"""What is done to a stored fleet as a whole: listing, verifying, trimming, backing up and recovering it.

It may import every part of the runtime but `runtime.app`, and `dunnage.files`, the engine and the schemas.
"""
