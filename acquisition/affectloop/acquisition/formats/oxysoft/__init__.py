"""OxySoft's text and Excel exports."""
