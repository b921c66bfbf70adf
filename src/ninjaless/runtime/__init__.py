"""What every op family stands on: device facts, compiling, the cache, the launcher and op registration."""
