"""Study files, the HTML report and the command line."""
