"""What the doors share. A door is another vendor's protocol, in front of any wire.

=============  ===================================================================================
``intake``     What a client asks beside messages and settings: hints, powers, and what is left out
``behind``     What the model behind the door takes
``answer``     What a door's writer consists of, and which calls may be sent
``fields``     Typed reading of a client's JSON
``marks``      The cache marks of OpenAI's two protocols
``route``      The route that joins a door's reader and writer
=============  ===================================================================================

Each door adds a reader, from its JSON to a `Request`, and a writer. Neither touches a socket.
"""
