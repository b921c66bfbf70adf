"""What every op family stands on: declaring ops, choosing a path, planning launches, and compiling."""
