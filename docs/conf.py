"""Build the site with `sphinx-build -W docs site`."""

project = "efevi"
author = "The efevi contributors"
copyright = author
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
myst_enable_extensions = ["dollarmath"]
myst_heading_anchors = 3
html_theme = "furo"
html_title = project
autodoc_member_order = "bysource"
autodoc_typehints = "none"
napoleon_use_ivar = True
