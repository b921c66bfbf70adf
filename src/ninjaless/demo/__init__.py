"""What this machine runs: `ops` checks and times each op for `ninjaless demo`, and `routes` names its path."""
