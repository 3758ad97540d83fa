"""The HTTP server, client, limits and error format that all services share.

Only `app` and `server` import FastAPI and uvicorn, so that clients start quickly.
"""
