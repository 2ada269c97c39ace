import reasonix

project = "reasonix"
release = reasonix.__version__
default_role = "any"
highlight_language = "none"
