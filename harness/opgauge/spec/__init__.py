"""YAML to typed, validated specs."""
