"""One folder per platform: translate, watch, act."""
