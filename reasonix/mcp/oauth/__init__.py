"""Logging in to an MCP server with OAuth 2.1.

`login` decides when to get a token, and how. It finds the authorization server with `discovery`,
asks it with `grants`, hears the browser's answer with `redirect`, and keeps the result in `store`.
Every request goes through `fetch`, and so through our transport, where a cancel can end it.

We use no OAuth library. Authlib sends its own requests, which a cancel could not end, and needs
Python 3.11 and ``cryptography``. oauthlib would only build three forms: the discovery, the
registration and the checks would still be ours.
"""
