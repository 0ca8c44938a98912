"""Audits of sandboxes that something else launches: a Compose service, or any command prefix."""
