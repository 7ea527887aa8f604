"""The routes under /api that the JavaScript client calls."""
