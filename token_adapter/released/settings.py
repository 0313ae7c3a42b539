METHODS = ("paper", "lines", "adaptive")
