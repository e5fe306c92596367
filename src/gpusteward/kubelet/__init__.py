"""The gRPC services and clients through which the agent meets the kubelet and the runtime."""
