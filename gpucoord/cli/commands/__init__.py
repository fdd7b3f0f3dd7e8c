"""One module a verb, each with `configure(parser)` and `run(args)`. Its docstring is its help."""
