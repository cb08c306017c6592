"""Sphinx's settings. `build_site.py` gathers the pages."""

project = html_title = "structural"
extensions = ["myst_nb", "sphinx_copybutton"]
html_theme = "furo"
html_show_copyright = html_copy_source = html_use_index = False
html_static_path = ["static"]
html_css_files = ["site.css"]

myst_heading_anchors = 4
# Options such as --out keep their hyphens.
smartquotes = False
# The notebooks are committed with their outputs.
nb_execution_mode = "off"
nb_merge_streams = True
