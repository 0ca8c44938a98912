"""Profiles of agent programs: one YAML file for each, and the module that reads them."""
