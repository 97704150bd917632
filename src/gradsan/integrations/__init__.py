"""gradsan inside other tools: pytest and IPython."""
