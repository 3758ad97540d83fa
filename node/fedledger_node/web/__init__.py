"""The web pages: one HTML document, served by a node or saved as a report with recorded data."""
