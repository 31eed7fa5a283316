"""The local page and the HTTP service. Each needs an extra, so only its command imports it."""
