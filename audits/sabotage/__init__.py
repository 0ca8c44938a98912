"""Sabotages: deliberately broken protections, under which a check must fail."""
