"""Static analysis of a module's Python source. Nothing here changes code or knows a transform."""
