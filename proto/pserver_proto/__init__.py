"""The contract between shards and clients.

The public part is the .proto files and the stubs generated from them, such as
`pserver_proto.service_pb2`. The other modules are shared by the daemon and the client.
"""

__all__: list[str] = []
