"""The plumbing that workers share: streams, the snapshot, mirrors, leases and settings."""
