"""The ways of telling a secret, which `secret_kinds` combines. All are pure functions of bytes."""
