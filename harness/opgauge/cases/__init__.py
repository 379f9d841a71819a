"""Specs to named, seeded inputs."""
