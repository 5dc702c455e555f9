"""What is done to a stored fleet as a whole: listing, verifying, trimming, backing up and recovering it."""
