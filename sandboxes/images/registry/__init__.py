"""Pulls images from registries. It runs on the host, with the user's network and logins."""
