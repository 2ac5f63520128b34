"""Reports of plans and layouts: terminal tables, HTML and JSON."""
