"""Makes the sockets and shared memory that ranks get with a new channel."""
