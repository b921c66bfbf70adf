"""Why other packages' builds fail, and how to make them work. Torch is only ever asked in a subprocess."""
