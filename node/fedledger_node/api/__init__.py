"""The node's REST API, with one module for each resource.

Each module builds its router from the services that it is given. A route's `name` is part of its
OpenAPI operation id and is its Prometheus label, so it must not change.
"""
