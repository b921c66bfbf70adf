"""`ninjaless install`: reading requirements, and planning who supplies each. Nothing here changes the environment."""
