"""Request and response models of the REST API, one module for each resource.

The Python client imports them too, so they must not import heavy libraries. Class names are OpenAPI
component names and field names are JSON keys, so neither can be renamed.
"""
