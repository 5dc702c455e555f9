"""One class for each place where a fleet is stored, such as its log, its inbox and its snapshot in Redis."""
