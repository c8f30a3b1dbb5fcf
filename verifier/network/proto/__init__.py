"""The messages that a Verifier exchanges, cut down to the fields it uses. Enums are plain numbers.

After changing a .proto file, run this in the repository root with grpcio-tools 1.74, whose
output loads on every protobuf release that we support:

    python -m grpc_tools.protoc -I. --python_out=. --pyi_out=. verifier/network/proto/*.proto
"""
